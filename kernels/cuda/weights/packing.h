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

  // Returns word `index` of the target's data.
  NIBBLE_HD uint32_t Word(size_t index) const {
    const TileFormat format = target.format;
    const size_t tile = index / (format.tile_bytes() / 4);
    const int word = static_cast<int>(index - tile * (format.tile_bytes() / 4));
    const int row = static_cast<int>(tile / 2 / target.column_tiles() * 2 + tile % 2) * kTileRows;
    const int column = static_cast<int>(tile / 2 % target.column_tiles()) * kTileColumns;
    const int low = format.low_bits();
    if (word < 32 * low) return PlaneWord(row, column, word, low, 0);
    if (word < 32 * format.bits) {
      return PlaneWord(row, column, word - 32 * low, format.high_bits(), low);
    }
    return ScaleWord(row, column, word - 32 * format.bits);
  }

 private:
  struct Weight {
    const StoredMatrix* part;  // It is null in the padding.
    int64_t index;
  };

  NIBBLE_HD Weight Find(int row, int column) const {
    if (row >= target.rows || column >= target.columns) return {nullptr, 0};
    int source = order.Source(row, target.rows), part = 0;
    while (source >= parts[part].shape.rows) source -= parts[part++].shape.rows;
    if (part_rows != nullptr) source = part_rows[source];
    return {&parts[part], int64_t{source} * target.columns + column};
  }

  NIBBLE_HD uint32_t PlaneWord(int row, int column, int index, int width, int first_bit) const {
    const TileFormat format = target.format;
    const int run = RunWords(width), lane = index / run % 32;
    const int word = index / run / 32 * run + index % run;
    uint32_t packed = 0;
    for (int pair = word * 16 / width; pair < (word + 1) * 16 / width; ++pair) {
      for (int element = 0; element < 2; ++element) {
        const Weight weight =
            Find(row + lane / 4 + pair % 2 * 8, column + pair / 2 * 8 + lane % 4 * 2 + element);
        if (weight.part == nullptr) continue;
        const uint32_t code = format.scheme == Scheme::kDense
                                  ? ToBf16(weight.part->Dense(weight.index)).bits
                                  : weight.part->Code(weight.index);
        packed |= (code >> first_bit & ((1u << width) - 1))
                  << PlaceInPlane(format.uses_table(), width, pair, element).shift;
      }
    }
    return packed;
  }

  NIBBLE_HD uint32_t ScaleWord(int row, int column, int index) const {
    const TileFormat format = target.format;
    const int entry = index / format.scale_words();
    uint32_t packed = 0;
    for (int lower = 0; lower < 2; ++lower) {
      const Weight weight =
          Find(row + entry % 8 + lower * 8, column + entry / 8 * kTileColumns / format.groups);
      if (weight.part == nullptr) continue;
      const auto offset = [&](auto scheme) {
        return scheme.Offset(*weight.part, weight.index, format.bits);
      };
      float value = index % format.scale_words() == 1 ? VisitScheme(format.scheme, offset)
                                                      : weight.part->Scale(weight.index);
      if (format.uses_table()) value /= table_factor;
      packed |= uint32_t{ToBf16(value).bits} << 16 * lower;
    }
    return packed;
  }
};

// Whether one launch can multiply both: they have the same columns, tile format and table.
bool DecodeAlike(const MatrixSource& first, const MatrixSource& second);
// Whether the sources can be the parts of one matrix: they must DecodeAlike, and have the same
// ColumnOrder.
bool CanStack(std::span<const MatrixSource> parts);

// Returns a Packer for sources that CanStack. The caller sets `parts` and the target's data.
Packer PackerFor(std::span<const MatrixSource> sources, RowOrder order);

}  // namespace nibble::cuda
