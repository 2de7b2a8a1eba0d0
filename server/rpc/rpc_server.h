#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "base/status.h"
#include "server/generation/generator.h"
#include "server/guard/guard.h"

namespace nibble {

inline constexpr int kMaxRequestBytes = 8 << 20;

// The gRPC port: nibble.v1.Inference, health and reflection. It serves from Start until it is
// destroyed, which gives the calls that are still open a moment to end and then cancels them.
class RpcServer {
 public:
  // `address` is HOST:PORT, and port 0 takes any free one. The generator and the guard must
  // outlive the server. It raises the process's limit on open files as far as it may.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const std::string& address,
                                                          Generator& generator, const Guard& guard,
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
