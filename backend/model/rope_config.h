#pragma once

#include <optional>

#include "base/json_file.h"
#include "kernels/spec/rope.h"

namespace nibble {

struct RopeConfig {
  Rotation rotation;
  int max_context = 0;  // `max_positions`, or more where the scaling extends it.
  PositionFactor query_factor;
};

// The RoPE defaults of a family's config class in transformers.
struct RopeDefaults {
  double theta = 10000;
  // If set, the sliding layers have a rotation of their own, and `theta` is that of the full ones.
  std::optional<double> sliding_theta;
  // If set, full layers whose rotation the config leaves out have a proportional one.
  std::optional<double> full_fraction;
  // If set, the family has partial RoPE with this default partial_rotary_factor: only the first
  // elements of a head rotate, and they pair among themselves.
  std::optional<double> leading_fraction;
  // If set, this JSON stands in for rope_parameters in a config that has no RoPE settings but a
  // theta.
  const char* parameters = nullptr;
  bool has_query_factor = false;  // Whether the family applies llama_4_scaling_beta.
};

// Reads a layer's rotation from rope_theta, rope_local_base_freq and rope_scaling (transformers 4)
// or rope_parameters (transformers 5). `max_positions` is the config's max_position_embeddings.
absl::StatusOr<RopeConfig> ReadRope(const JsonNode& config, const RopeDefaults& defaults,
                                    bool slides, int head_dim, int max_positions);

}  // namespace nibble
