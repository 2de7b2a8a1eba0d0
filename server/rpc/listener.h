#pragma once

#include <functional>
#include <memory>
#include <stop_token>
#include <thread>

#include "base/status.h"
#include "server/metrics/metrics.h"
#include "server/net/listen_address.h"

namespace nibble {

// Accepts the gRPC port's connections. gRPC's own listener takes descriptors until none is left,
// and version 1.51 then never accepts again. This one closes the connections that exceed gRPC's
// share of the descriptors, and tries again after any error. Destroying it closes the port.
class RpcListener {
 public:
  // Takes ownership of a connected, non-blocking socket.
  using Handler = std::function<void(int listener, int connection)>;

  static absl::StatusOr<std::unique_ptr<RpcListener>> Bind(const ListenAddress& address);
  ~RpcListener();

  int port() const { return port_; }

  // Starts the thread that accepts connections and calls `handler`. Call it once.
  void Start(Handler handler, Metrics& metrics);

 private:
  explicit RpcListener(int socket) : socket_(socket) {}
  void Run(const std::stop_token& stop, const Handler& handler, Metrics& metrics) const;

  const int socket_;
  int port_ = 0;
  std::jthread thread_;
};

}  // namespace nibble
