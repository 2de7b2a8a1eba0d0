#pragma once

#include "base/json_file.h"
#include "kernels/spec/rope.h"

namespace nibble {

struct RopeConfig {
  Rotation rotation;
  int max_context = 0;  // `max_positions`, or more where the scaling extends it.
};

// Reads rope_theta and rope_scaling (transformers 4) or rope_parameters (transformers 5).
// `max_positions` is the config's max_position_embeddings.
absl::StatusOr<RopeConfig> ReadRope(const JsonNode& config, int head_dim, int max_positions);

}  // namespace nibble
