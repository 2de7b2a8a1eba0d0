#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include "server/metrics/metrics.h"

namespace nibble {

// Takes each call that no service has a method for, counts it, and ends it with UNIMPLEMENTED.
class UnknownMethods final : public grpc::CallbackGenericService {
 public:
  explicit UnknownMethods(Metrics& metrics) : metrics_(metrics) {}

  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override {
    metrics_.CountUnknownGrpcMethod();
    return CallbackGenericService::CreateReactor(context);
  }

 private:
  Metrics& metrics_;
};

}  // namespace nibble
