#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/options.h"
#include "kernels/spec/device.h"

namespace nibble {

// `device` comes from OpenCudaDevice.
absl::StatusOr<std::unique_ptr<Backend>> LoadCudaBackend(std::unique_ptr<Device> device,
                                                         const BackendOptions& options);

}  // namespace nibble
