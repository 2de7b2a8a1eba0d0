#pragma once

#include <chrono>
#include <memory>

#include "base/status.h"
#include "server/generation/generator.h"
#include "server/guard/guard.h"
#include "server/metrics/metrics.h"
#include "server/net/listen_address.h"

namespace nibble {

inline constexpr int kMaxRequestBytes = 32 << 20;

// The gRPC port: nibble.v1.Inference, health and reflection. It serves from Start until it is
// destroyed, which gives the calls that are still open a moment to end and then cancels them.
class RpcServer {
 public:
  // The generator, the guard and the metrics must outlive the server.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const ListenAddress& address,
                                                          Generator& generator, const Guard& guard,
                                                          Metrics& metrics,
                                                          std::chrono::seconds max_connection_age);
  ~RpcServer();

  int port() const;

  // The health service says NOT_SERVING before ReportServing, and permanently after ReportStopped.
  // Both are thread-safe.
  void ReportServing();
  void ReportStopped();
  // Closes the port and sends GOAWAY, so that clients take new calls elsewhere. Open calls go on.
  void StartDraining();

 private:
  struct Impl;
  explicit RpcServer(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace nibble
