// How the GPU stores a weight matrix. Plain C++, so that the CPU can test the index maps.
//
// A tile is 16 rows x 64 columns, laid out as the A operands of four mma.m16n8k16: lane 4g + t
// holds 16 pairs of neighbouring weights, and pair 4j + i is in row g + 8 (i % 2), from column
// 16j + 8 (i / 2) + 2t. The codes come first, then the scales. A unit is two tiles, one above the
// other; it is what a warp multiplies at a time. Units follow each other along the columns.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "base/float16.h"
#include "base/math.h"

namespace nibble::cuda {

inline constexpr int kTileRows = 16, kTileColumns = 64, kUnitRows = 2 * kTileRows;

enum class Rule {
  kDense,      // The code is a bf16.
  kTable,      // table[code] * scale
  kAffine,     // (code - 2^(bits - 1)) * scale + bias
  kZeroPoint,  // (code - zero) * scale
};

struct TileFormat {
  Rule rule;
  int bits;
  int groups;  // Scales in each row of a tile.

  // A code is cut into a low and a high plane whose widths divide 16, so that one shift and one
  // mask take a pair out of each.
  NIBBLE_HD constexpr int low_bits() const { return bits == 16 ? 16 : bits >= 4 ? 4 : 2; }
  NIBBLE_HD constexpr int high_bits() const { return bits - low_bits(); }
  NIBBLE_HD constexpr int code_bytes() const { return 128 * bits; }
  // Rows g and g + 8 share a word of scales, which a word of biases or zero points may follow.
  NIBBLE_HD constexpr int scale_words() const {
    return rule == Rule::kAffine || rule == Rule::kZeroPoint ? 2 : 1;
  }
  // A zero point is stored plus this, as the kernels have a code when they subtract it.
  NIBBLE_HD constexpr int zero_offset() const { return bits == 8 ? -128 : 128; }
  NIBBLE_HD constexpr int group_bytes() const { return 8 * 4 * scale_words(); }
  NIBBLE_HD constexpr int tile_bytes() const { return code_bytes() + groups * group_bytes(); }
  NIBBLE_HD constexpr int unit_bytes() const { return 2 * tile_bytes(); }
  friend bool operator==(const TileFormat&, const TileFormat&) = default;
};

// A lane has `width` words of a plane, stored in runs of up to four so that it loads each at once.
NIBBLE_HD constexpr int RunWords(int width) { return width < 4 ? width : 4; }
NIBBLE_HD constexpr int PlaneWordIndex(int width, int lane, int word) {
  const int run = RunWords(width);
  return (word / run * 32 + lane) * run + word % run;
}

// Where a lane's share of a plane keeps one element (0 or 1) of a pair.
struct BitPlace {
  int word, shift;
};
NIBBLE_HD constexpr BitPlace PlaceInPlane(Rule rule, int width, int pair, int element) {
  const int pairs_in_word = 16 / width, index = pair % pairs_in_word;
  // A table looks a pair up by its byte. The other rules work on both halves of a word at once.
  const int shift = rule == Rule::kTable ? 8 * index + 4 * element : width * index + 16 * element;
  return {pair / pairs_in_word, shift};
}

struct TiledMatrix {
  const std::byte* data;
  TileFormat format;
  int rows, columns;  // Before the padding, which is zero.
  Bf16 table[16];

  NIBBLE_HD int row_units() const { return CeilDiv(rows, kUnitRows); }
  NIBBLE_HD int column_tiles() const { return CeilDiv(columns, kTileColumns); }
  NIBBLE_HD size_t unit_offset(int row_unit, int column_tile) const {
    return (static_cast<size_t>(row_unit) * column_tiles() + column_tile) * format.unit_bytes();
  }
  NIBBLE_HD size_t bytes() const { return unit_offset(row_units(), 0); }

  // One weight, rounded as the tensor cores get it.
  NIBBLE_HD Bf16 At(int row, int column) const {
    const auto* words = reinterpret_cast<const uint32_t*>(
        data + unit_offset(row / kUnitRows, column / kTileColumns) +
        row / kTileRows % 2 * format.tile_bytes());
    const int g = row % 8, lower = row / 8 % 2, k = column % kTileColumns;
    const int lane = 4 * g + k % 8 / 2, pair = k / 16 * 4 + k / 8 % 2 * 2 + lower;
    const auto plane = [&](int first_word, int width) {
      const BitPlace place = PlaceInPlane(format.rule, width, pair, k % 2);
      return words[first_word + PlaneWordIndex(width, lane, place.word)] >> place.shift &
             ((1u << width) - 1);
    };
    const int low = format.low_bits(), high = format.high_bits();
    const uint32_t code = plane(0, low) | (high > 0 ? plane(32 * low, high) << low : 0);
    if (format.rule == Rule::kDense) return {static_cast<uint16_t>(code)};

    const int group = k * format.groups / kTileColumns;
    const uint32_t* scales = words + 32 * format.bits + (group * 8 + g) * format.scale_words();
    const auto half = [&](uint32_t word) {
      return ToFloat(Bf16{static_cast<uint16_t>(word >> 16 * lower)});
    };
    if (format.rule == Rule::kTable) return ToBf16(ToFloat(table[code]) * half(scales[0]));
    if (format.rule == Rule::kZeroPoint) {
      const auto shifted = static_cast<float>(static_cast<int>(code) + format.zero_offset());
      return ToBf16((shifted - half(scales[1])) * half(scales[0]));
    }
    const int centred = static_cast<int>(code) - (1 << (format.bits - 1));
    return ToBf16(fmaf(static_cast<float>(centred), half(scales[0]), half(scales[1])));
  }
};

}  // namespace nibble::cuda
