#pragma once

#include <chrono>
#include <memory>

#include "base/status.h"
#include "server/generation/generator.h"
#include "server/guard/guard.h"
#include "server/metrics/metrics.h"
#include "server/net/listen_address.h"

namespace nibble {

inline constexpr int kMaxRequestBytes = 8 << 20;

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

  // Health is NOT_SERVING before the first of these, and for good after the second. Thread-safe.
  void ReportServing();
  void ReportStopped();
  // Stops listening, and has each caller take its next calls elsewhere. Open calls go on.
  void SendCallersAway();

 private:
  struct Parts;
  explicit RpcServer(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

}  // namespace nibble
