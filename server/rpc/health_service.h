#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

namespace nibble {

// grpc.health.v1.Health, for the whole server ("") and for nibble.v1.Inference. It starts as
// NOT_SERVING, unlike gRPC's built-in health service, which is SERVING as soon as the port opens.
// Thread-safe.
class HealthService {
 public:
  static std::unique_ptr<HealthService> Make();
  virtual ~HealthService() = default;

  virtual grpc::Service& service() = 0;

  virtual void SetServing() = 0;
  // Makes the status NOT_SERVING permanently. Watchers are told, and their calls then end with
  // UNAVAILABLE.
  virtual void Close() = 0;
};

}  // namespace nibble
