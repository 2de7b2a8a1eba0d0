#pragma once

#include <memory>
#include <string>

#include "base/status.h"
#include "server/http/service.h"

namespace nibble {

// An HTTP/1.1 server. One thread serves every socket and answers GETs, and a few workers run the
// calls, so a probe never waits for one. It serves from Start until it is destroyed, which gives
// the calls in flight half a second to finish.
class HttpServer {
 public:
  // `host` is a name or an address without brackets. Port 0 takes any free port.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const std::string& host, int port,
                                                           HttpService service);
  virtual ~HttpServer() = default;

  virtual int port() const = 0;
  // Closes idle connections and turns keep-alive off, so a caller's next request can go elsewhere.
  virtual void StartDraining() = 0;
};

}  // namespace nibble
