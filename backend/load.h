#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/options.h"

namespace nibble {

// Chooses the device, loads the model and sizes the cache. The error's message is for the operator:
// it names the file, key or flag, and what to do.
absl::StatusOr<std::unique_ptr<Backend>> LoadBackend(const BackendOptions& options);

}  // namespace nibble
