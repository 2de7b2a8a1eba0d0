#pragma once

#include "backend/model/model_spec.h"
#include "backend/options.h"
#include "backend/runtime/startup/device_profile.h"

namespace nibble {

// A GPU's defaults and sizes, without its layer builder and its driver's version. It needs no CUDA,
// so
// --check can use it on any host.
DeviceProfile GpuProfile(const BackendOptions& options);

// Refuses a model that needs arithmetic which only the CPU's kernels have.
absl::Status CheckRunsOnGpu(const ModelSpec& spec);

}  // namespace nibble
