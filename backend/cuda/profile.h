#pragma once

#include "backend/options.h"
#include "backend/runtime/startup/device_profile.h"

namespace nibble {

// A GPU's defaults and sizes, without its layer builder and its driver's version. It needs no CUDA,
// so
// --check can use it on any host.
DeviceProfile GpuProfile(const BackendOptions& options);

}  // namespace nibble
