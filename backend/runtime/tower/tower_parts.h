// The weights of a vision tower on a device. Each part takes its number of rows from the size of
// its spans.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/checkpoint/tower_weights.h"
#include "kernels/spec/device.h"

namespace nibble {

// As TowerNormSpec. One that was never loaded changes nothing.
struct TowerNorm {
  // y may be x, and must be if the norm is absent.
  absl::Status Run(Device& device, std::span<const Bf16> x, std::span<Bf16> y) const;

  int size = 0;
  float eps = 0;
  Array<float> weight, bias;
};

// As TowerLinearSpec.
struct TowerLinear {
  int rows() const { return matrix->shape().rows; }
  // Writes the start of `room`, and returns that. `spare` has room for a copy of x.
  absl::StatusOr<std::span<Bf16>> Run(Device& device, std::span<const Bf16> x, std::span<Bf16> room,
                                      std::span<Bf16> spare) const;

  std::unique_ptr<Matrix> matrix;  // Null for a part that is absent.
  Array<float> bias;
  std::optional<std::array<float, 4>> bounds;
};

struct TowerLayer {
  TowerNorm attention_norm, query_norm, key_norm, value_norm, attention_post_norm;
  TowerNorm mlp_norm, mlp_post_norm;
  std::vector<TowerLinear> qkv;
  TowerLinear output, gate, up, down;
};

struct TowerParts {
  static absl::StatusOr<TowerParts> Load(Device& device, const TowerSource& source);

  TowerLinear patches;
  Array<Bf16> positions;
  Array<uint64_t> turns;  // These two are as in AxialRopeBuffers.
  Array<int32_t> pair_axes;
  std::vector<TowerLayer> layers;

  // The ending has either `hidden`, or the scale and the shift of PoolBuffers.
  Array<float> pool_scale, pool_shift;
  TowerNorm final_norm;
  TowerLinear hidden, output;

  Array<int32_t> decoder_axes;  // As in TowerSpec.
  int64_t bytes = 0;
};

}  // namespace nibble
