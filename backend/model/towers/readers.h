// Each family's reader of a tower, and what they share.
#pragma once

#include <array>
#include <string>

#include "backend/model/towers/tower_spec.h"
#include "base/json_file.h"

namespace nibble {

// These limits are far above any real tower's sizes.
inline constexpr int kMaxPatchSide = 256, kMaxMerge = 16;

absl::StatusOr<TowerSpec> ReadQwen35Tower(const JsonNode& config, const JsonNode& processor,
                                          const ModelSpec& decoder);
absl::StatusOr<TowerSpec> ReadGemma4Tower(const JsonNode& config, const JsonNode& processor,
                                          const ModelSpec& decoder);

// The defaults of a family's image processor in transformers.
struct PixelDefaults {
  bool normalizes;
  std::array<double, 3> mean, deviation;
};

// Sets pixel_scale and pixel_shift, and refuses any resizing but the bicubic one.
absl::Status ReadPixelScaling(const JsonNode& processor, const PixelDefaults& defaults,
                              TowerSpec& tower);
// Refuses a size of the processor that differs from the tower's.
absl::Status CheckAgrees(const JsonNode& node, int fallback, int towers_size);
// Refuses heads that AttentionParams does not take. `node` is the key that decides their size.
absl::Status CheckHeads(const JsonNode& node, const TowerSpec& tower);
// Refuses any activation but the tanh GELU.
absl::Status CheckTanhGelu(const JsonNode& node);
absl::StatusOr<double> ReadAxialTheta(const JsonNode& vision, double fallback);
absl::StatusOr<int32_t> ReadTokenId(const JsonNode& node, int fallback, const ModelSpec& decoder);

}  // namespace nibble
