#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

namespace nibble {

// grpc.health.v1.Health, for the whole server ("") and for nibble.v1.Inference. It starts as
// NOT_SERVING, which is why gRPC's own will not do: that one is SERVING when the port opens.
// Thread-safe.
class HealthService {
 public:
  static std::unique_ptr<HealthService> Make();
  virtual ~HealthService() = default;

  virtual grpc::Service& service() = 0;

  virtual void SetServing() = 0;
  // NOT_SERVING for good. Watchers are told, and their calls then end with UNAVAILABLE.
  virtual void Close() = 0;
};

}  // namespace nibble
