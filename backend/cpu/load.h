#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/options.h"
#include "backend/runtime/startup/device_profile.h"

namespace nibble {

DeviceProfile CpuProfile();

// Refuses what only a GPU can do.
absl::Status CheckCpuOptions(const BackendOptions& options);

absl::StatusOr<std::unique_ptr<Backend>> LoadCpuBackend(const BackendOptions& options);

}  // namespace nibble
