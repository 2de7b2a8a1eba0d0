// How the GPU stores a weight matrix. This is plain C++, so that the CPU can test the index maps.
//
// A tile is 16 rows by 64 columns: the A operands of four mma.m16n8k16, j = 0 to 3. A supertile is
// two tiles, one above the other. Supertiles follow each other along the columns, so the tiles lie
// in memory in this order:
//
//                 columns 0-63   64-127   128-191
//     rows  0-15        0           2         4       the first row of supertiles
//     rows 16-31        1           3         5
//     rows 32-47        6           8        10       the second
//     rows 48-63        7           9        11
//
// Lane 4g + t of a warp owns 16 pairs of neighbouring weights in a tile, as mma.sync and wgmma both
// want them. Pairs 4j to 4j + 3 are its four registers of operand j:
//
//                 columns 16j + 2t and the next    columns 16j + 8 + 2t and the next
//     row g                pair 4j                           pair 4j + 2
//     row g + 8            pair 4j + 1                       pair 4j + 3
//
// The bytes of a tile are:
//
//     low plane    [lane][low_bits words]     the low bits of the lane's 32 codes
//     high plane   [lane][high_bits words]    their other bits, if there are any
//     scales       [group][g][scale_words]    bf16 for rows g and g + 8, and then their offsets
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/float16.h"
#include "base/math.h"
#include "kernels/cuda/weights/formats.h"

namespace nibble::cuda {

inline constexpr int kTileRows = 16, kTileColumns = 64, kSupertileRows = 2 * kTileRows;

// A lane has `width` words of a plane of that width. They are stored in runs of up to four,
// [run][lane][word], so that a warp loads each run in one conflict-free instruction.
NIBBLE_HD constexpr int RunWords(int width) { return width < 4 ? width : 4; }
NIBBLE_HD constexpr int PlaneWordIndex(int width, int lane, int word) {
  const int run = RunWords(width);
  return (word / run * 32 + lane) * run + word % run;
}

// Where one element (0 or 1) of a pair lies among a lane's words of a plane.
struct BitPlace {
  int word, shift;
};
NIBBLE_HD constexpr BitPlace PlaceInPlane(bool uses_table, int width, int pair, int element) {
  const int pairs_in_word = 16 / width, index = pair % pairs_in_word;
  // A table looks a pair up by its byte. The other schemes work on both halves of a word at once.
  const int shift = uses_table ? 8 * index + 4 * element : width * index + 16 * element;
  return {pair / pairs_in_word, shift};
}

// A view of a matrix in device memory.
struct TiledMatrix {
  const std::byte* data;
  TileFormat format;
  int rows, columns;  // These leave out the padding to whole supertiles, whose weights are zero.
  Bf16 table[16];

  NIBBLE_HD int row_supertiles() const { return CeilDiv(rows, kSupertileRows); }
  NIBBLE_HD int column_tiles() const { return CeilDiv(columns, kTileColumns); }
  NIBBLE_HD size_t supertile_offset(int row_supertile, int column_tile) const {
    return (static_cast<size_t>(row_supertile) * column_tiles() + column_tile) *
           format.supertile_bytes();
  }
  NIBBLE_HD size_t bytes() const { return supertile_offset(row_supertiles(), 0); }

  // Returns one weight, rounded as the tensor cores get it.
  NIBBLE_HD Bf16 At(int row, int column) const {
    const auto* words = reinterpret_cast<const uint32_t*>(
        data + supertile_offset(row / kSupertileRows, column / kTileColumns) +
        row / kTileRows % 2 * format.tile_bytes());
    const int g = row % 8, lower = row / 8 % 2, k = column % kTileColumns;
    const int lane = 4 * g + k % 8 / 2, pair = k / 16 * 4 + k / 8 % 2 * 2 + lower;
    const auto plane = [&](int first_word, int width) {
      const BitPlace place = PlaceInPlane(format.uses_table(), width, pair, k % 2);
      return words[first_word + PlaneWordIndex(width, lane, place.word)] >> place.shift &
             ((1u << width) - 1);
    };
    const int low = format.low_bits(), high = format.high_bits();
    const uint32_t code = plane(0, low) | (high > 0 ? plane(32 * low, high) << low : 0);
    if (format.scheme == Scheme::kDense) return {static_cast<uint16_t>(code)};

    const int group = k * format.groups / kTileColumns;
    const uint32_t* scales = words + 32 * format.bits + (group * 8 + g) * format.scale_words();
    const auto half = [&](uint32_t word) {
      return ToFloat(Bf16{static_cast<uint16_t>(word >> 16 * lower)});
    };
    const CodedWeight weight{format.bits, code, half(scales[0]),
                             format.has_offsets() ? half(scales[1]) : 0, table};
    return ToBf16(VisitScheme(format.scheme, [&](auto scheme) { return scheme.Weight(weight); }));
  }
};

}  // namespace nibble::cuda
