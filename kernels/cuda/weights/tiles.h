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
//
// Byte scales are [g][2 words] instead, at ByteScaleShift. If any tile's scheme has factors, they
// follow the last tile, in fp32, as [row tile][g][rows g and g + 8].
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/float16.h"
#include "base/math.h"
#include "kernels/cuda/weights/formats.h"

namespace nibble::cuda {

inline constexpr int kTileRows = 16, kTileColumns = 64, kSupertileRows = 2 * kTileRows;
// The FP8 tensor cores sum this many columns, with about 14 bits, before the sum moves to fp32.
inline constexpr int kFp8StepColumns = 2 * kTileColumns;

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
// Returns a pair's rank in its plane. This is its own inverse.
NIBBLE_HD constexpr int PairRank(Packing packing, int pair) {
  return packing == Packing::kByRow ? (pair & ~3) | (pair >> 1 & 1) | (pair << 1 & 2) : pair;
}
NIBBLE_HD constexpr BitPlace PlaceInPlane(Packing packing, int width, int pair, int element) {
  pair = PairRank(packing, pair);
  const int pairs_in_word = 16 / width, index = pair % pairs_in_word;
  return {pair / pairs_in_word, packing == Packing::kHalves ? width * index + 16 * element
                                                            : width * (2 * index + element)};
}

// Returns the place in its word of a code's bit, for Packing::kE2M1. Pairs 0, 1 and 2 of a word are
// in their places in bf16 after a rotation by 0, 3 and 6 bits. That leaves bits 0, 1, 3 and 4 of
// each half, which one multiplication moves to theirs.
NIBBLE_HD constexpr int E2M1Place(int pair, int element, int bit) {
  if (pair % 4 == 3) return (bit < 2 ? bit + 3 : bit - 2) + 16 * element;
  return ((bit < 3 ? bit + 6 : 15) + 16 * element + pair % 4 * 3) % 32;
}

// Returns a word that has only this element's `bits` of a plane.
NIBBLE_HD constexpr uint32_t Deposit(Packing packing, int width, int pair, int element,
                                     uint32_t bits) {
  if (packing != Packing::kE2M1) return bits << PlaceInPlane(packing, width, pair, element).shift;
  uint32_t word = 0;
  for (int bit = 0; bit < width; ++bit) word |= (bits >> bit & 1) << E2M1Place(pair, element, bit);
  return word;
}
// This is the inverse of Deposit.
NIBBLE_HD constexpr uint32_t Extract(Packing packing, int width, int pair, int element,
                                     uint32_t word) {
  if (packing != Packing::kE2M1) {
    return word >> PlaceInPlane(packing, width, pair, element).shift & ((1u << width) - 1);
  }
  uint32_t bits = 0;
  for (int bit = 0; bit < width; ++bit) bits |= (word >> E2M1Place(pair, element, bit) & 1) << bit;
  return bits;
}

NIBBLE_HD constexpr uint32_t RotateLeft(uint32_t word, int by) {
  return word << by | word >> (32 - by) % 32;
}

// A word of byte scales has those of two groups, for rows g and g + 8 (`lower`). Returns the
// rotation that takes one of them there from the word's low byte.
NIBBLE_HD constexpr int ByteScaleShift(int group, int lower) {
  return 4 + 16 * lower + group % 2 * 8;
}

// Rows of a matrix whose supertiles are all alike. Most matrices are one band. One that stacks
// parts of different formats has a band for each, or is crossed.
struct Band {
  struct Tile {
    TileFormat format;
    int bytes;
    int loop;  // The row of kMixedLoops that takes it.
  };

  int first_supertile;
  int supertile_bytes;
  size_t offset;  // Of its first tile, in the matrix's data.
  Tile tiles[2];  // The upper and the lower one of a supertile.
};

// A band starts at a multiple of this, so that no work tile of the wgmma kernel spans two.
inline constexpr int kBandRows = 128, kMaxBands = 3;

// In a crossed matrix, a supertile is 16 rows of one part above 16 rows of another, each tile in
// its own format. Kernels trade halves of their sums, so that an epilogue gets 8 rows of each in a
// tile. This turns the epilogue's row into the tiles' row, and back.
NIBBLE_HD constexpr int CrossedRow(int row) {
  return (row & ~24) | (row >> 1 & 8) | (row << 1 & 16);
}

// A view of a matrix in device memory.
struct TiledMatrix {
  // Rows that have these formats in the upper and lower tiles of their supertiles.
  struct BandShape {
    int rows;
    TileFormat upper, lower;
  };
  // These lay a matrix out, and leave its `data` and `table` to the caller.
  static TiledMatrix Of(TileFormat format, int rows, int columns);
  static TiledMatrix OfBands(std::span<const BandShape> shapes, int columns, bool crossed);

  const std::byte* data;
  int rows, columns;  // These leave out the padding to whole supertiles, whose weights are zero.
  size_t factors_at, total_bytes;
  TileFormat format;  // That of its largest tiles.
  int kernels;        // A row of kOwnKernelFormats, or kMixedKernels.
  bool uses_table, crossed;
  bool takes_fp8_inputs;  // Whether it is all FP8, with one scale or none for each kFp8StepColumns.
  Bf16 table[16];
  int band_count;
  Band bands[kMaxBands];

  NIBBLE_HD int row_supertiles() const { return CeilDiv(rows, kSupertileRows); }
  NIBBLE_HD int column_tiles() const { return CeilDiv(columns, kTileColumns); }
  NIBBLE_HD size_t bytes() const { return total_bytes; }
  NIBBLE_HD bool has_factors() const { return total_bytes > factors_at; }
  NIBBLE_HD int table_bytes() const { return uses_table ? TileFormat::kTableBytes : 0; }
  bool is_mixed() const { return kernels == kMixedKernels; }
  // Returns the format whose needs of registers and stages its kernels were compiled for.
  TileFormat kernel_format() const { return kOwnKernelFormats[is_mixed() ? 0 : kernels]; }

  NIBBLE_HD int BandIndex(int row_supertile) const {
    int index = 0;
    for (int i = 1; i < kMaxBands; ++i)
      index += i < band_count && row_supertile >= bands[i].first_supertile;
    return index;
  }
  // Returns the offset of the supertile's first column tile.
  NIBBLE_HD size_t SupertileOffset(const Band& band, int row_supertile) const {
    return band.offset + static_cast<size_t>(row_supertile - band.first_supertile) *
                             column_tiles() * band.supertile_bytes;
  }
  // Returns the offset of the factors of rows g and g + 8 of a row tile.
  NIBBLE_HD size_t FactorOffset(int row_tile, int g) const {
    return factors_at + (row_tile * 8 + g) * 2 * sizeof(float);
  }

  // Returns one weight, rounded as the tensor cores get it, and again after its factor.
  NIBBLE_HD Bf16 At(int row, int column) const {
    if (crossed) row = CrossedRow(row);
    const Band& band = bands[BandIndex(row / kSupertileRows)];
    const int second = row / kTileRows % 2;
    const std::byte* tile = data + SupertileOffset(band, row / kSupertileRows) +
                            column / kTileColumns * band.supertile_bytes +
                            second * band.tiles[0].bytes;
    const Bf16 weight = InTile(reinterpret_cast<const uint32_t*>(tile), band.tiles[second].format,
                               row % kTileRows, column % kTileColumns);
    if (!has_factors()) return weight;
    const auto* factors =
        reinterpret_cast<const float*>(data + FactorOffset(row / kTileRows, row % 8));
    return ToBf16(ToFloat(weight) * factors[row / 8 % 2]);
  }

  NIBBLE_HD Bf16 InTile(const uint32_t* words, TileFormat its, int row, int k) const {
    const int g = row % 8, lower = row / 8;
    const int lane = 4 * g + k % 8 / 2, pair = k / 16 * 4 + k / 8 % 2 * 2 + lower;
    const auto plane = [&](int first_word, int width) {
      const int word = PlaneWordIndex(width, lane, PairRank(its.packing(), pair) * width / 16);
      return Extract(its.packing(), width, pair, k % 2, words[first_word + word]);
    };
    const int low = its.low_bits(), high = its.high_bits();
    const uint32_t code = plane(0, low) | (high > 0 ? plane(32 * low, high) << low : 0);
    if (its.scheme == Scheme::kDense) return {static_cast<uint16_t>(code)};

    const auto number = [](uint32_t bits) { return ToFloat(Bf16{static_cast<uint16_t>(bits)}); };
    const int group = k * its.groups / kTileColumns;
    const uint32_t* scales = words + 32 * its.bits;
    CodedWeight weight{its.bits, code, Fp8Scheme::kUnitScale, 0, table};
    if (its.has_byte_scales()) {
      const uint32_t moved =
          RotateLeft(scales[2 * g + group / 2], 32 - ByteScaleShift(group, lower));
      weight.scale = number(kByteScaleBits | (moved & 255) << 4);
    } else if (its.groups > 0) {
      scales += (group * 8 + g) * its.scale_words();
      weight.scale = number(scales[0] >> 16 * lower);
      if (its.has_offsets()) weight.offset = number(scales[1] >> 16 * lower);
    }
    return ToBf16(VisitScheme(its.scheme, [&](auto scheme) { return scheme.Weight(weight); }));
  }
};

}  // namespace nibble::cuda
