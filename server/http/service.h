// HttpService: the routes that an HttpServer serves, with their handlers and limits.
#pragma once

#include <openssl/types.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "base/status.h"
#include "server/guard/caller.h"
#include "server/http/origins.h"

namespace nibble {

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string content_type = "text/plain; charset=utf-8";
  std::map<std::string, std::string> headers;
  bool more = false;  // Whether the body continues in another part. Only a call may set it.
};

// A POST whose answer takes time. It is made and called on the server's workers, by one at a time.
// It is destroyed after its last part, or as soon as the connection closes.
class HttpCall {
 public:
  // Asks for Next to be called. It is thread-safe, never blocks, and may outlive the server.
  using Wake = std::function<void()>;

  virtual ~HttpCall() = default;

  // Returns the next part of the response, or nothing if none is ready. After the first part, only
  // `body` and `more` are used. It is called at the start, after each part has been written, and
  // after a wake, but never during a write: so a slow reader holds the call back.
  virtual std::optional<HttpResponse> Next() = 0;
};

// Answers GET and HEAD on the thread that serves the sockets, and so must be quick. `rest` is what
// follows the route's own path, without percent-encoding.
using HttpGetHandler = std::function<HttpResponse(std::string_view rest)>;
using HttpPostHandler = std::function<std::unique_ptr<HttpCall>(
    std::string_view body, const Caller& caller, HttpCall::Wake wake)>;
using HttpHandler = std::variant<HttpGetHandler, HttpPostHandler>;

// A path that ends in a slash also takes every path below it, unless it is "/".
using HttpRoutes = std::map<std::string, HttpHandler>;

struct HttpLimits {
  // The server lowers this to half of the process's descriptors. A connection beyond the limit
  // evicts the one that has been idle for longest. Calls may hold only seven eighths of the
  // connections, so that a probe always finds an idle one to evict.
  int connections = 8192;
  int header_bytes = 16 << 10;
  int body_bytes = 32 << 20;
  int64_t buffered_bytes = 256 << 20;  // The bodies that are arriving or wait for a worker.
  // The time that a request has to arrive, idle time before it included. Each write has as long.
  std::chrono::milliseconds timeout = std::chrono::seconds(75);
  // An older connection closes after its next answer. 0 for no limit.
  std::chrono::milliseconds max_age{0};
};

struct HttpService {
  HttpRoutes routes;
  // Builds the response for an error that the server itself finds, such as an unknown path.
  using ErrorFormat = std::function<HttpResponse(int status, std::string_view message)>;
  ErrorFormat format_error;
  // Each takes the place of `format_error` for the paths that start with its key.
  std::map<std::string, ErrorFormat> error_formats;
  // If set, every response has an x-request-id: the request's own, or else one that this makes.
  std::function<std::string()> new_request_id;
  // If set, it is called for each request that is malformed or beyond the limits.
  std::function<void(const Caller& caller, int status, std::string_view message)> on_refusal;
  // If set, it is called for each request whose path has no route.
  std::function<void()> on_unknown_route;
  HttpLimits limits;
  // If set, it is called for each routed request before the body is read. An error gives a 401.
  std::function<absl::Status(std::string_view path, std::string_view authorization, Caller& caller)>
      authorize;
  // If set, a connection that starts with a TLS handshake gets this context. Others stay plain.
  std::function<std::shared_ptr<SSL_CTX>()> tls_context;
  OriginPolicy origins;
};

}  // namespace nibble
