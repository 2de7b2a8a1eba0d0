#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>
#include <string>
#include <vector>

namespace nibble {

// Reflection, as grpc.reflection.v1 and as v1alpha. Both list `services` and themselves, and take a
// thread for each call.
std::vector<std::unique_ptr<grpc::Service>> MakeReflectionServices(
    std::vector<std::string> services);

}  // namespace nibble
