// Loads a model onto a device, and sizes the limits and the cache to fit.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/options.h"
#include "backend/runtime/startup/device_profile.h"

namespace nibble {

// An error's message is for the operator: it names the file, key or flag, and what to do.
absl::StatusOr<std::unique_ptr<Backend>> StartBackend(std::unique_ptr<Device> device,
                                                      const DeviceProfile& profile,
                                                      const BackendOptions& options);

}  // namespace nibble
