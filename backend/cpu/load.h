#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/options.h"

namespace nibble {

absl::StatusOr<std::unique_ptr<Backend>> LoadCpuBackend(const BackendOptions& options);

}  // namespace nibble
