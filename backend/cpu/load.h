#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/options.h"
#include "backend/runtime/startup/device_profile.h"

namespace nibble {

DeviceProfile CpuProfile();

absl::StatusOr<std::unique_ptr<Backend>> LoadCpuBackend(const BackendOptions& options);

}  // namespace nibble
