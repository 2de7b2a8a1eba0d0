// What can be told of a model without loading it.
#pragma once

#include <cstddef>
#include <set>
#include <string>

#include "backend/model/model_spec.h"
#include "backend/options.h"

namespace nibble {

// Fails as LoadBackend would on a config, or on an adapter. It needs no weights of the base or the
// drafter.
absl::StatusOr<ModelSpec> CheckConfigs(const BackendOptions& options);

struct ModelEstimate {
  std::string architecture;
  std::set<std::string> weight_formats;
  std::string drafter;  // As BackendInfo has it. The sizes include it.
  absl::Status images;  // OK if they include a vision tower, and otherwise why not.
  bool on_gpu = false;  // What the sizes are for.
  int context = 0;
  size_t weight_bytes = 0, workspace_bytes = 0;
  size_t cache_bytes = 0;  // For one sequence of `context` tokens.
};

// Checks every tensor too, and opens no device. For `headers_only`, see OpenCheckpoint.
absl::StatusOr<ModelEstimate> EstimateModel(const BackendOptions& options, bool headers_only);

}  // namespace nibble
