// Reads single weights out of the formats of weights.h, on the host or in a repacking kernel.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "base/float16.h"
#include "base/math.h"
#include "kernels/spec/gguf_blocks.h"
#include "kernels/spec/small_floats.h"
#include "kernels/spec/weights.h"

namespace nibble {

NIBBLE_HD float FloatAt(const std::byte* data, FloatType type, int64_t index) {
  if (type == FloatType::kF32) {
    float value;
    memcpy(&value, data + index * 4, 4);
    return value;
  }
  uint16_t bits;
  memcpy(&bits, data + index * 2, 2);
  return type == FloatType::kBf16 ? ToFloat(Bf16{bits}) : ToFloat(F16{bits});
}

// The pointers of a MatrixSource. `index` is row * columns + column throughout, as the model counts
// them, but that columns count in `order`.
struct StoredMatrix {
  MatrixShape shape;
  const std::byte *data = nullptr, *scales = nullptr, *biases = nullptr;
  const std::byte *nested_absmax = nullptr, *nested_table = nullptr;  // Null unless nested.
  float nested_offset = 0;
  Layout layout = Layout::kBitsandbytesOrMlx;
  const std::byte* zeros = nullptr;
  const int32_t* order = nullptr;  // MatrixSource::ColumnOrder(), which the caller sets and keeps.
  int scale_rows = 1;
  float global_scale = 1;
  const float* row_scales = nullptr;  // --quantize nvfp4 has these in place of the global scale.
  GgufType gguf_type{};
  int block_weights = 0, block_bytes = 0;
  const std::byte* codebook = nullptr;
  Transposition stored_rows, stored_columns;
  Interleaving interleaving;

  // The source must be neither random nor still to be quantized.
  static StoredMatrix Of(const MatrixSource& source) {
    StoredMatrix stored{source.shape, source.data.data(), source.scales.data(),
                        source.biases.data()};
    stored.layout = source.layout;
    stored.zeros = source.zeros.empty() ? nullptr : source.zeros.data();
    if (source.nested) {
      stored.nested_absmax = source.nested->absmax.data();
      stored.nested_table = source.nested->table.data();
      stored.nested_offset = source.nested->offset;
    }
    stored.scale_rows = source.scale_rows;
    stored.global_scale = source.global_scale;
    if (source.layout == Layout::kGguf) {
      stored.gguf_type = source.gguf_type;
      stored.block_weights = TraitsOf(source.gguf_type).block_weights;
      stored.block_bytes = TraitsOf(source.gguf_type).block_bytes;
      stored.codebook = source.codebook.data();
    }
    stored.stored_rows = source.stored_rows;
    stored.stored_columns = source.stored_columns;
    stored.interleaving = source.interleaving;
    return stored;
  }

  // Returns the weight itself. `table` is the source's.
  float Weight(int64_t index, const std::array<float, 16>& table) const {
    const auto code = [&] { return static_cast<float>(Code(index)); };
    switch (shape.format.kind) {
      case WeightFormat::Kind::kDense:
        break;
      case WeightFormat::Kind::kTable:
        return table[Code(index)] * Scale(index);
      case WeightFormat::Kind::kAffine:
        return code() * Scale(index) + Bias(index);
      case WeightFormat::Kind::kZeroPoint:
      case WeightFormat::Kind::kSymmetric:
        return (code() - static_cast<float>(Zero(index))) * Scale(index);
      case WeightFormat::Kind::kFp8:
        return FromE4M3(Code(index)) * Scale(index);
      case WeightFormat::Kind::kNvfp4:
        return FromE2M1(Code(index)) * Scale(index) * GlobalScale(index / shape.columns);
    }
    return Dense(index);
  }

  NIBBLE_HD float Dense(int64_t index) const {
    return FloatAt(data, shape.format.type, Place(index));
  }

  // bitsandbytes puts the first of two codes in the high nibble; MLX writes a little-endian stream.
  NIBBLE_HD uint32_t Code(int64_t index) const {
    if (layout == Layout::kGguf) {
      const int64_t place = Place(index);
      return BlockAt(place).Code(Within(place));
    }
    if (shape.format.kind == WeightFormat::Kind::kZeroPoint) {
      return ZeroPointCode(index / shape.columns, index % shape.columns);
    }
    const auto byte = [&](int64_t at) { return static_cast<uint32_t>(data[at]); };
    if (shape.format.kind == WeightFormat::Kind::kSymmetric) return byte(index) ^ 128;
    if (shape.format.kind == WeightFormat::Kind::kTable && layout == Layout::kBitsandbytesOrMlx) {
      return index % 2 ? byte(index / 2) & 15 : byte(index / 2) >> 4;
    }
    const int bits = shape.format.bits;
    const int64_t first = Place(index) * bits;
    const int shift = static_cast<int>(first % 8);
    const uint32_t window = byte(first / 8) | (shift + bits > 8 ? byte(first / 8 + 1) << 8 : 0);
    return window >> shift & ((1u << bits) - 1);
  }

  NIBBLE_HD float Scale(int64_t index) const {
    if (layout == Layout::kGguf) {
      const GgufGroup group = GgufGroupAt(index);
      return group.d * static_cast<float>(group.scale);
    }
    int64_t group = Place(index) / shape.format.group;
    if (layout == Layout::kBytes || layout == Layout::kBytesE8m0) {
      group = index / shape.columns / scale_rows * CeilDiv(shape.columns, shape.format.group) +
              index % shape.columns / shape.format.group;
    }
    if (layout == Layout::kMxfp4 || layout == Layout::kBytesE8m0) {
      return FromE8M0(static_cast<uint32_t>(scales[group]));
    }
    if (layout == Layout::kNvfp4) return FromE4M3(static_cast<uint32_t>(scales[group]));
    if (transposed()) group = group % groups() * shape.rows + group / groups();
    if (nested_table == nullptr) return FloatAt(scales, shape.format.type, group);
    return FloatAt(nested_table, FloatType::kF32, static_cast<int64_t>(scales[group])) *
               FloatAt(nested_absmax, FloatType::kF32, group / 256) +
           nested_offset;
  }

  // Returns the largest scale in a row of MXFP4, as its byte. A GGUF block starts with that.
  NIBBLE_HD uint32_t LargestScaleByte(int64_t row) const {
    const int64_t first = Place(row * shape.columns) / shape.columns * groups();
    const bool in_blocks = layout == Layout::kGguf;
    uint32_t largest = 0;
    for (int64_t group = first; group < first + groups(); ++group) {
      const auto byte =
          static_cast<uint32_t>(in_blocks ? data[group * block_bytes] : scales[group]);
      largest = byte > largest ? byte : largest;
    }
    return largest;
  }

  // NVFP4's Scale() leaves this out.
  NIBBLE_HD float GlobalScale(int64_t row) const {
    return row_scales != nullptr ? row_scales[row] : global_scale;
  }

  NIBBLE_HD float Bias(int64_t index) const {
    if (layout == Layout::kGguf) {
      const GgufGroup group = GgufGroupAt(index);
      return -group.m * static_cast<float>(group.min);
    }
    return FloatAt(biases, shape.format.type, index / shape.format.group);
  }

  NIBBLE_HD uint32_t ZeroPointCode(int64_t row, int64_t column) const {
    if (order != nullptr) column = order[column];
    const int shift = LogFields();
    if (layout == Layout::kAwq) return Field(Word(data, column * RowWords() + (row >> shift)), row);
    const int64_t word = column >> shift;
    return Field(
        Word(data, transposed() ? word * shape.rows + row : row * (shape.columns >> shift) + word),
        column);
  }

  NIBBLE_HD uint32_t Zero(int64_t index) const {
    if (zeros == nullptr) return 1u << (shape.format.bits - 1);
    const int64_t row = index / shape.columns, group = index % shape.columns / shape.format.group;
    const int64_t run = row >> LogFields();
    uint32_t word = Word(zeros, transposed() ? group * RowWords() + run : run * groups() + group);
    // GPTQ subtracts 1 from whole words, so a zero point of 0 has borrowed from its neighbour.
    if (layout == Layout::kGptq) word += shape.format.bits == 4 ? 0x11111111 : 0x01010101;
    return Field(word, row);
  }

  // Returns the index that a weight has in the file.
  NIBBLE_HD int64_t Place(int64_t index) const {
    if (!stored_rows.moves() && !stored_columns.moves() && !interleaving.moves()) return index;
    const auto own_row = static_cast<int>(index / shape.columns);
    const int64_t row =
        int64_t{stored_rows.Stored(own_row)} * interleaving.parts + interleaving.part;
    const int64_t column =
        stored_columns.Stored(static_cast<int>(index - int64_t{own_row} * shape.columns));
    return interleaving.by_column ? column * shape.rows * interleaving.parts + row
                                  : row * shape.columns + column;
  }

  // Returns the GGUF block that holds a Place(). A block has 32 or 256 weights.
  NIBBLE_HD GgufBlock BlockAt(int64_t place) const {
    return {gguf_type, data + (place >> (block_weights == 32 ? 5 : 8)) * block_bytes, codebook};
  }

 private:
  NIBBLE_HD int Within(int64_t place) const {
    return static_cast<int>(place & (block_weights - 1));
  }
  NIBBLE_HD GgufGroup GgufGroupAt(int64_t index) const {
    const int64_t place = Place(index);
    return BlockAt(place).GroupOf(Within(place));
  }

  // Whether rows vary fastest in the codes, the scales and the zero points.
  NIBBLE_HD bool transposed() const {
    return layout == Layout::kAwq || layout == Layout::kGptq || layout == Layout::kGptqV2;
  }
  NIBBLE_HD int groups() const { return shape.columns / shape.format.group; }
  NIBBLE_HD int LogFields() const { return shape.format.bits == 4 ? 3 : 2; }  // log2(codes/word)
  NIBBLE_HD int64_t RowWords() const { return ((shape.rows - 1) >> LogFields()) + 1; }

  NIBBLE_HD static uint32_t Word(const std::byte* words, int64_t index) {
    uint32_t word;
    memcpy(&word, words + 4 * index, 4);
    return word;
  }
  // AWQ has the even ones of a word's eight values before the odd ones.
  NIBBLE_HD uint32_t Field(uint32_t word, int64_t index) const {
    int place = static_cast<int>(index) & ((1 << LogFields()) - 1);
    if (layout == Layout::kAwq) place = place / 2 + place % 2 * 4;
    return word >> place * shape.format.bits & ((1u << shape.format.bits) - 1);
  }
};

}  // namespace nibble
