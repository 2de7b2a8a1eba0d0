// What an HTTP server serves, and within which limits.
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

#include "server/guard/caller.h"

namespace nibble {

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string content_type = "text/plain; charset=utf-8";
  std::map<std::string, std::string> headers;
  bool more = false;  // From a call only: the body goes on in the next part.
};

// A POST whose answer takes time. It is made and called on the server's workers, by one at a time.
// It is destroyed after its last part, or as soon as the connection closes.
class HttpCall {
 public:
  // Asks for Next to be called. It is thread-safe, never blocks, and may outlive the server.
  using Wake = std::function<void()>;

  virtual ~HttpCall() = default;

  // The next part of the response, or nothing for now. Of later parts only `body` and `more` count.
  // It is called at the start, after each part has been written, and after a wake, but never during
  // a write: so a slow reader holds the call back.
  virtual std::optional<HttpResponse> Next() = 0;
};

// Answers GET and HEAD on the thread that serves the sockets, and so must be quick. `rest` is what
// follows the route's own path, without percent-encoding.
using HttpGetHandler = std::function<HttpResponse(std::string_view rest)>;
using HttpPostHandler = std::function<std::unique_ptr<HttpCall>(
    std::string_view body, const Caller& caller, HttpCall::Wake wake)>;
using HttpHandler = std::variant<HttpGetHandler, HttpPostHandler>;

// A path that ends in a slash also takes every path below it.
using HttpRoutes = std::map<std::string, HttpHandler>;

struct HttpLimits {
  // At most half of the process's descriptors. One more closes the quietest that has no call. Calls
  // may have seven eighths, so that a probe always finds one to close.
  int connections = 8192;
  int header_bytes = 16 << 10;
  int body_bytes = 8 << 20;
  int64_t buffered_bytes = 256 << 20;  // The bodies that are arriving or wait for a worker.
  // For a request to arrive whole, idle time included, and again for each write.
  std::chrono::milliseconds timeout = std::chrono::seconds(75);
  // An older connection closes after its next answer. 0 for no limit.
  std::chrono::milliseconds max_age{0};
};

struct HttpSite {
  HttpRoutes routes;
  // Words the server's own refusals.
  std::function<HttpResponse(int status, std::string_view message)> refusal;
  // If set, it hears of each request that is malformed or beyond the limits.
  std::function<void(const Caller& caller, int status, std::string_view message)> on_refusal;
  HttpLimits limits;
  // If set, it sees each request for a route before its body is read, and may refuse it.
  std::function<std::optional<HttpResponse>(std::string_view path, std::string_view authorization,
                                            Caller& caller)>
      screen;
  // If set, a connection that starts with a TLS handshake gets this context. Others stay plain.
  std::function<std::shared_ptr<SSL_CTX>()> tls_context;
};

}  // namespace nibble
