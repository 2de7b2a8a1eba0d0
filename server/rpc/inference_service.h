#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/generation/generator.h"

namespace nibble {

inline constexpr char kInferenceServiceName[] = "nibble.v1.Inference";

// The generator must outlive the service.
std::unique_ptr<grpc::Service> MakeInferenceService(Generator& generator);

}  // namespace nibble
