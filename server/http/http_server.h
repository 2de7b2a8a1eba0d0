#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "base/status.h"

namespace nibble {

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string content_type = "text/plain; charset=utf-8";
};

// What answers GET and HEAD at each path. Handlers run on the server's one thread: none may block.
using HttpRoutes = std::map<std::string, std::function<HttpResponse()>>;

struct HttpLimits {
  int connections = 512;  // One more closes the connection that has been quiet for longest.
  int header_bytes = 16 << 10;
  int body_bytes = 16 << 10;
  // For a request to arrive whole, idle time included, and again for its answer to be read.
  std::chrono::milliseconds timeout = std::chrono::seconds(75);
};

// An HTTP/1.1 server on a thread of its own. It serves from Start until it is destroyed.
class HttpServer {
 public:
  // `host` is a name or an address without brackets. Port 0 takes any free port.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const std::string& host, int port,
                                                           HttpRoutes routes,
                                                           const HttpLimits& limits = {});
  virtual ~HttpServer() = default;

  virtual int port() const = 0;
};

}  // namespace nibble
