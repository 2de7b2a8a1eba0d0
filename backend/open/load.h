#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/options.h"

namespace nibble {

// Fails as LoadBackend would if the device cannot be had. It loads no model, and starts a GPU's
// driver, which LoadBackend then need not wait for.
absl::Status CheckDevice(const BackendOptions& options);

// Chooses the device, loads the model and sizes the cache. The error's message is for the operator:
// it names the file, key or flag, and what to do.
absl::StatusOr<std::unique_ptr<Backend>> LoadBackend(const BackendOptions& options);

}  // namespace nibble
