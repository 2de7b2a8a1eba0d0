// The kernels that only images need: those of a vision tower, and RoPE along several axes. All
// spans are device memory.
//
// A tower's rows are patches, token by token. A token is a square of `merge` x `merge` patches, and
// both the tokens of an image and the patches of a token run row by row.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/float16.h"
#include "base/host_device.h"
#include "kernels/spec/validated.h"

namespace nibble {

// A patch's place in its image, counted in patches. A list of them also serves as the positions of
// AxialRopeBuffers, with the row as axis 0.
struct PatchPlace {
  int32_t row, column;
};

// Cuts patches out of an image: y = pixel * scale[channel] + shift[channel]. The caller guarantees
// that the patches lie within the image.
struct PatchesParams {
  using Buffers = struct PatchesBuffers;
  static constexpr char kName[] = "patches";

  int patches;
  int side;           // Of a patch, in pixels.
  int width, height;  // Of the image.
  std::array<float, 3> scale, shift;

  absl::Status Validate() const;
};
struct PatchesBuffers {
  std::span<const uint8_t> pixels;     // [height][width][3]
  std::span<const PatchPlace> places;  // [patches]
  std::span<Bf16> y;                   // [patches][side][side][3]

  absl::Status Check(const PatchesParams& params) const;
};

// How a table holds learned position embeddings.
enum class PositionTable {
  kSquare,  // [side][side], stretched over the image bilinearly and with its corners aligned.
  kAxes,    // [2][side]: an entry for the column, plus one for the row.
};

// Adds each patch's position embedding to y, in fp32 and rounded to bf16 once.
struct AddPositionsParams {
  using Buffers = struct AddPositionsBuffers;
  static constexpr char kName[] = "add positions";

  int patches, columns;
  PositionTable table;
  int side;
  int grid_rows, grid_columns;  // Of the image, in patches. Every place lies within them.

  absl::Status Validate() const;
  int table_rows() const { return (table == PositionTable::kSquare ? side : 2) * side; }
};
struct AddPositionsBuffers {
  std::span<const Bf16> table;         // [table_rows()][columns]
  std::span<const PatchPlace> places;  // [patches]
  std::span<Bf16> y;                   // [patches][columns]

  absl::Status Check(const AddPositionsParams& params) const;
};

// A row of a position table, and its share of a patch's embedding.
struct PositionTap {
  int64_t row = 0;
  float weight = 0;
};
inline constexpr int kPositionTaps = 4;

// Returns one of the kPositionTaps terms of a patch's position embedding.
NIBBLE_HD PositionTap TapOf(const AddPositionsParams& p, PatchPlace place, int tap) {
  if (p.table == PositionTable::kAxes) {
    return {tap == 0 ? place.column : p.side + place.row, tap < 2 ? 1.0f : 0.0f};
  }
  // Along one side, `index` of `size` falls between two entries.
  const auto neighbour = [&](int index, int size, bool after) -> PositionTap {
    const int64_t scaled = int64_t{index} * (p.side - 1), divisor = size > 1 ? size - 1 : 1;
    const int64_t before = scaled / divisor;
    const float share = static_cast<float>(scaled % divisor) / static_cast<float>(divisor);
    return {after && before + 1 < p.side ? before + 1 : before, after ? share : 1 - share};
  };
  const PositionTap row = neighbour(place.row, p.grid_rows, tap / 2 == 1);
  const PositionTap column = neighbour(place.column, p.grid_columns, tap % 2 == 1);
  return {row.row * p.side + column.row, row.weight * column.weight};
}

// y = (x - mean(x)) * rsqrt(variance(x) + eps) * weight + bias, for each row. y may be x.
struct LayerNormParams {
  using Buffers = struct LayerNormBuffers;
  static constexpr char kName[] = "layer norm";

  int rows, columns;
  float eps;

  absl::Status Validate() const;
};
struct LayerNormBuffers {
  std::span<const Bf16> x;              // [rows][columns]
  std::span<const float> weight, bias;  // [columns]
  std::span<Bf16> y;

  absl::Status Check(const LayerNormParams& params) const;
};

// x = GELU(x), in place.
struct GeluParams {
  using Buffers = struct GeluBuffers;
  static constexpr char kName[] = "gelu";

  int64_t elements;
  bool exact;  // Whether it takes the error function, or else its approximation by tanh.

  absl::Status Validate() const;
};
struct GeluBuffers {
  std::span<Bf16> x;

  absl::Status Check(const GeluParams& params) const;
};

// y = x, held between two bounds and rounded to bf16. A bound may be infinite. y may be x.
struct ClampParams {
  using Buffers = struct ClampBuffers;
  static constexpr char kName[] = "clamp";

  int64_t elements;
  float low, high;

  absl::Status Validate() const;
};
struct ClampBuffers {
  std::span<const Bf16> x;
  std::span<Bf16> y;

  absl::Status Check(const ClampParams& params) const;
};

// RoPE in which a token has a position on each of several axes, in place. A head is `parts` equal
// parts. In each, elements i and i + distance turn together for i < pairs, by the position on that
// pair's axis. Where a token's positions are all equal, it gets the bits that RopeParams gives.
struct AxialRopeParams {
  using Buffers = struct AxialRopeBuffers;
  static constexpr char kName[] = "axial rope";

  int tokens, heads, head_dim;
  int axes;
  int parts, pairs, distance;
  float magnitude = 1;  // As in Rotation.

  absl::Status Validate() const;
};
struct AxialRopeBuffers {
  std::span<Bf16> x;                   // [tokens][heads][head_dim]
  std::span<const int32_t> positions;  // [tokens][axes]
  std::span<const uint64_t> turns;     // [parts][pairs], in the units of Rotation::Turns()
  std::span<const int32_t> pair_axes;  // [parts][pairs], each below `axes`

  absl::Status Check(const AxialRopeParams& params) const;
};

// Average pooling: y[i] = mean(x[i]) * scale + shift, by column and in fp32.
struct PoolParams {
  using Buffers = struct PoolBuffers;
  static constexpr char kName[] = "pool";

  int rows, group, columns;

  absl::Status Validate() const;
};
struct PoolBuffers {
  std::span<const Bf16> x;              // [rows][group][columns]
  std::span<const float> scale, shift;  // [columns]
  std::span<Bf16> y;                    // [rows][columns]

  absl::Status Check(const PoolParams& params) const;
};

}  // namespace nibble
