// Repacks weights from the layouts of checkpoints into the tiles of tiles.h. This is plain C++,
// which a kernel calls for each word of its output.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/cuda/weights/tiles.h"
#include "kernels/spec/stored.h"

namespace nibble::cuda {

TileFormat TileFormatFor(const MatrixShape& shape);

// Rounding a table to bf16 biases every weight the same way. So the table is first multiplied by
// the factor under which it rounds best, and the scales are divided by that factor.
struct RoundedTable {
  std::array<Bf16, 16> values;
  float factor;
};
RoundedTable RoundTable(const std::array<float, 16>& table);

// How the rows of several matrices become the rows of one. Rows g and g + 8 of a tile end up in
// one thread, so the paired orders put there the two values that an epilogue combines.
struct RowOrder {
  enum class Kind {
    kJoined,       // The parts follow each other.
    kPairedParts,  // Row i of the first part is paired with row i of the second: gate and up.
    // The parts are joined, and element i of each head is paired with element i + head_dim / 2, its
    // partner in RoPE.
    kPairedHalves,
  };
  Kind kind = Kind::kJoined;
  int head_dim = 0;

  // Returns the row of the joined parts that becomes `row` of the result, which has `rows`.
  NIBBLE_HD int Source(int row, int rows) const {
    if (kind == Kind::kJoined) return row;
    const int span = kind == Kind::kPairedParts ? rows : head_dim, within = row % span;
    return row - within + within / 8 % 2 * (span / 2) + within / kTileRows * 8 + within % 8;
  }
  // This is the inverse of Source.
  NIBBLE_HD int Target(int source, int rows) const {
    if (kind == Kind::kJoined) return source;
    const int span = kind == Kind::kPairedParts ? rows : head_dim, within = source % span;
    const int half = within >= span / 2, pair = within - half * (span / 2);
    return source - within + pair / 8 * kTileRows + half * 8 + pair % 8;
  }
};

inline constexpr int kMaxParts = 4;

// Computes the words of a TiledMatrix from up to kMaxParts stored matrices.
struct Packer {
  StoredMatrix parts[kMaxParts];
  RowOrder order;
  TiledMatrix target;
  float table_factor;
  const int32_t* part_rows = nullptr;  // If set, row i of each part is its stored row part_rows[i].

  // Returns word `index` of the target's tiles.
  NIBBLE_HD uint32_t Word(size_t index) const {
    const Band* band = target.bands + target.band_count - 1;
    while (4 * index < band->offset) --band;
    const size_t within = index - band->offset / 4,
                 supertile = within / (band->supertile_bytes / 4);
    int word = static_cast<int>(within - supertile * (band->supertile_bytes / 4));
    const int second = 4 * word >= band->tiles[0].bytes;
    word -= second * band->tiles[0].bytes / 4;
    const auto in_band = static_cast<int>(supertile / target.column_tiles());
    const Tile tile{band->tiles[second].format,
                    (band->first_supertile + in_band) * kSupertileRows + second * kTileRows,
                    static_cast<int>(supertile % target.column_tiles()) * kTileColumns};
    const int low = tile.format.low_bits(), bits = tile.format.bits;
    if (word < 32 * low) return PlaneWord(tile, word, low, 0);
    if (word < 32 * bits) return PlaneWord(tile, word - 32 * low, bits - low, low);
    return tile.format.has_byte_scales() ? ByteScaleWord(tile, word - 32 * bits)
                                         : ScaleWord(tile, word - 32 * bits);
  }

  // Returns the factor of one of the tiles' rows. The kernels read FP8's NaN as a number, so the
  // factor is NaN if the row has that code in column `first`, or in every `step`th after it.
  NIBBLE_HD float Factor(int row, int first, int step) const {
    const Weight weight = Find(row, 0);
    if (weight.part == nullptr) return 1;
    const Band& band = target.bands[target.BandIndex(row / kSupertileRows)];
    const Scheme scheme = band.tiles[row / kTileRows % 2].format.scheme;
    bool has_nan = false;
    for (int column = first; scheme == Scheme::kFp8 && column < target.columns; column += step) {
      has_nan |= IsNanE4M3(static_cast<uint32_t>(weight.part->data[weight.index + column]));
    }
    return has_nan ? NAN : VisitScheme(scheme, [&](auto each) {
      return each.Factor(*weight.part, weight.index / target.columns);
    });
  }
  NIBBLE_HD size_t FactorOffset(int row) const {
    return target.FactorOffset(row / kTileRows, row % 8) + row / 8 % 2 * sizeof(float);
  }

 private:
  struct Tile {
    TileFormat format;
    int row, column;
  };
  struct Weight {
    const StoredMatrix* part;  // It is null in the padding.
    int64_t index;
  };

  NIBBLE_HD Weight Find(int row, int column) const {
    if (row >= target.rows || column >= target.columns) return {nullptr, 0};
    int source = order.Source(target.crossed ? CrossedRow(row) : row, target.rows), part = 0;
    while (source >= parts[part].shape.rows) source -= parts[part++].shape.rows;
    if (part_rows != nullptr) source = part_rows[source];
    return {&parts[part], int64_t{source} * target.columns + column};
  }

  NIBBLE_HD uint32_t PlaneWord(const Tile& tile, int index, int width, int first_bit) const {
    const int run = RunWords(width), lane = index / run % 32;
    const int word = index / run / 32 * run + index % run;
    const Packing packing = tile.format.packing();
    uint32_t packed = 0;
    for (int rank = word * 16 / width; rank < (word + 1) * 16 / width; ++rank) {
      const int pair = PairRank(packing, rank);
      for (int element = 0; element < 2; ++element) {
        const Weight weight = Find(tile.row + lane / 4 + pair % 2 * 8,
                                   tile.column + pair / 2 * 8 + lane % 4 * 2 + element);
        const uint32_t code = CodeOf(tile, weight);
        packed |= Deposit(packing, width, pair, element, code >> first_bit & ((1u << width) - 1));
      }
    }
    return packed;
  }

  NIBBLE_HD static uint32_t CodeOf(const Tile& tile, const Weight& weight) {
    if (weight.part == nullptr) {
      return tile.format.scheme == Scheme::kSymmetric ? 1u << (tile.format.bits - 1) : 0;
    }
    return VisitScheme(tile.format.scheme,
                       [&](auto scheme) { return scheme.Code(*weight.part, weight.index); });
  }

  // Returns a group's scale, or its offset. Both are 0 in the padding.
  NIBBLE_HD float Parameter(const Tile& tile, int row, int group, bool offset) const {
    const TileFormat format = tile.format;
    const Weight weight = Find(tile.row + row, tile.column + group * kTileColumns / format.groups);
    if (weight.part == nullptr) return 0;
    const float value = VisitScheme(format.scheme, [&](auto scheme) {
      return offset ? scheme.Offset(*weight.part, weight.index, format.bits)
                    : scheme.Scale(*weight.part, weight.index);
    });
    return format.uses_table() ? value / table_factor : value;
  }

  NIBBLE_HD uint32_t ScaleWord(const Tile& tile, int index) const {
    const int words = tile.format.scale_words(), entry = index / words;
    uint32_t packed = 0;
    for (int lower = 0; lower < 2; ++lower) {
      const float value = Parameter(tile, entry % 8 + lower * 8, entry / 8, index % words == 1);
      packed |= uint32_t{ToBf16(value).bits} << 16 * lower;
    }
    return packed;
  }

  NIBBLE_HD uint32_t ByteScaleWord(const Tile& tile, int index) const {
    uint32_t packed = 0;
    for (int i = 0; i < 4; ++i) {
      const int group = index % 2 * 2 + i / 2, lower = i % 2;
      const float scale = Parameter(tile, index / 2 + lower * 8, group, /*offset=*/false);
      packed |= RotateLeft(NarrowScale(scale), ByteScaleShift(group, lower));
    }
    return packed;
  }
};

// Whether the two would be one band: they have the same columns, tile format and table.
bool DecodeAlike(const MatrixSource& first, const MatrixSource& second);
// Whether the sources can be the parts of one matrix in this order. They must have the same columns
// and ColumnOrder, and at most one table. A change of format must come at a multiple of kBandRows
// or, in kPairedParts order, between two parts that fill whole tiles.
bool CanStack(std::span<const MatrixSource> parts, RowOrder order);

// Returns a Packer for sources that CanStack. The caller sets `parts` and the target's data.
Packer PackerFor(std::span<const MatrixSource> sources, RowOrder order);

}  // namespace nibble::cuda
