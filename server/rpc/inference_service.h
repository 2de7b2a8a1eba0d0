#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/generation/generator.h"
#include "server/guard/guard.h"

namespace nibble {

inline constexpr char kInferenceServiceName[] = "nibble.v1.Inference";

// Both must outlive the service.
std::unique_ptr<grpc::Service> MakeInferenceService(Generator& generator, const Guard& guard);

}  // namespace nibble
