#include "kernels/reference/linear.h"

#include <numeric>

#include "kernels/reference/elementwise.h"
#include "kernels/spec/gguf_blocks.h"
#include "kernels/spec/quantize.h"

namespace nibble::reference {
namespace {

using Bytes = std::span<const std::byte>;

// Field `index` of a little-endian stream of fields.
uint32_t FieldAt(Bytes stream, int bits, size_t index) {
  uint32_t field = 0;
  for (int bit = 0; bit < bits; ++bit) {
    const size_t at = index * bits + bit;
    field |= (std::to_integer<uint32_t>(stream[at / 8]) >> at % 8 & 1) << bit;
  }
  return field;
}

double NumberAt(Bytes stream, FloatType type, size_t index) {
  return Decode(FieldAt(stream, 8 * BytesOf(type), index), type);
}

double Bf16Error(double value) { return std::fabs(Round(value, FloatType::kBf16) - value); }

Expected TableWeight(double entry, double absmax) {
  const double value = entry * absmax;
  return RoundedToBf16({value, kBf16Rounding * (2 + kBf16Rounding) * std::fabs(value)});
}

Expected AffineWeight(int bits, double code, double scale, double bias) {
  const double middle = 1 << (bits - 1);
  const double from_zero = code * Bf16Error(scale) + Bf16Error(bias);
  const double from_middle =
      kBf16Rounding * (std::fabs((code - middle) * scale) + std::fabs(bias + middle * scale));
  return RoundedToBf16({scale * code + bias, from_zero + from_middle});
}

double E4M3(uint32_t code) {
  const int exponent = static_cast<int>(code >> 3 & 15), mantissa = static_cast<int>(code & 7);
  if (exponent == 15 && mantissa == 7) return NAN;
  const double size =
      exponent == 0 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, exponent - 10);
  return code >= 128 ? -size : size;
}

// FP8 by row and NVFP4 are exact in a product, and only an embedding rounds them.
Expected ExactWeight(double value) {
  return RoundedToBf16({value, 4 * kF32Rounding * std::fabs(value)});
}

Expected ByteWeight(const MatrixSource& source, size_t row, size_t column) {
  const WeightFormat& format = source.shape.format;
  const size_t columns = source.shape.columns, group = format.group;
  const size_t block = row / source.scale_rows * CeilDiv(columns, group) + column / group;
  const double scale = source.layout == Layout::kBytesE8m0
                           ? std::exp2(FieldAt(source.scales, 8, block) - 127.0)
                           : NumberAt(source.scales, format.type, block);
  const uint32_t code = FieldAt(source.data, 8, row * columns + column);
  if (format.kind == WeightFormat::Kind::kSymmetric) {
    return TableWeight(static_cast<int8_t>(code), scale);
  }
  return group >= columns ? ExactWeight(E4M3(code) * scale) : TableWeight(E4M3(code), scale);
}

// gguf_blocks.h says where a block keeps each number, and the checkpoints' tests hold that against
// the format's own library. Only the numbers' meaning is worked out here.
Expected GgufWeight(const MatrixSource& source, size_t index) {
  const GgufTraits& traits = TraitsOf(source.gguf_type);
  const GgufBlock block(traits.type,
                        &source.data[index / traits.block_weights * traits.block_bytes],
                        source.codebook.data());
  const auto within = static_cast<int>(index % traits.block_weights);
  const GgufGroup group = block.GroupOf(within);
  const double scale = double{group.d} * group.scale, code = block.Code(within);
  const int bits = traits.format.bits;
  if (traits.format.kind == WeightFormat::Kind::kAffine) {
    return AffineWeight(bits, code, scale, -double{group.m} * group.min);
  }
  return TableWeight(traits.format.kind == WeightFormat::Kind::kTable
                         ? source.table[block.Code(within)]
                         : code - (1 << (bits - 1)),
                     scale);
}

// Returns the file's index for each of the model's.
std::vector<size_t> StoredIndices(const Transposition& order, size_t count) {
  std::vector<size_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  const size_t stretch = static_cast<size_t>(order.outer) * order.inner * order.run;
  for (size_t start = order.first, next = start; start < count; start += stretch) {
    for (size_t outer = 0; outer < order.outer; ++outer) {
      for (size_t inner = 0; inner < order.inner; ++inner) {
        for (size_t i = 0; i < order.run; ++i) {
          indices[next++] = start + (inner * order.outer + outer) * order.run + i;
        }
      }
    }
  }
  return indices;
}

// bitsandbytes keeps the first code of each byte in the high nibble.
uint32_t TableCode(Bytes codes, size_t index) { return FieldAt(codes, 4, index ^ 1); }

double Absmax(const MatrixSource& source, size_t block) {
  if (!source.nested) return NumberAt(source.scales, FloatType::kF32, block);
  const MatrixSource::Nested& nested = *source.nested;
  return NumberAt(nested.table, FloatType::kF32, FieldAt(source.scales, 8, block)) *
             NumberAt(nested.absmax, FloatType::kF32, block / nested.block) +
         nested.offset;
}

double DenseWeight(const MatrixSource& source, size_t index) {
  if (!source.random) return NumberAt(source.data, source.shape.format.type, index);
  return ToFloat(RandomWeight(source.random->seed, source.random->deviation, index));
}

// Each tensor is an array of 32-bit words, and so a stream of fields whose last axis is padded.
Expected ZeroPointWeight(const MatrixSource& source, size_t row, size_t column) {
  constexpr int kAwqPlaces[] = {0, 4, 1, 5, 2, 6, 3, 7};
  const FloatType type = source.shape.format.type;
  const int bits = source.shape.format.bits, group_size = source.shape.format.group;
  const size_t rows = source.shape.rows, columns = source.shape.columns, in_word = 32 / bits;
  const size_t groups = columns / group_size, padded_rows = RoundUp(rows, in_word);
  const size_t group = source.column_groups.empty() ? column / group_size
                                                    : FieldAt(source.column_groups, 32, column);
  double code = 0, zero = 1 << (bits - 1), scale = 0;
  if (source.layout == Layout::kCompressed) {
    code = FieldAt(source.data, bits, row * columns + column);
    scale = NumberAt(source.scales, type, row * groups + group);
    if (!source.zeros.empty()) {
      zero =
          FieldAt(source.zeros, bits, (row / in_word * groups + group) * in_word + row % in_word);
    }
  } else {
    const bool awq = source.layout == Layout::kAwq;
    const size_t place = awq ? row / 8 * 8 + kAwqPlaces[row % 8] : row;
    code = FieldAt(source.data, bits,
                   awq ? column * padded_rows + place
                       : (column / in_word * rows + row) * in_word + column % in_word);
    scale = NumberAt(source.scales, type, group * rows + row);
    // The first version adds one to each field of a word, with a carry from field to field.
    const size_t wanted = group * padded_rows + place;
    for (size_t field = wanted / in_word * in_word, carry = 0; field <= wanted; ++field) {
      const size_t sum =
          FieldAt(source.zeros, bits, field) + (source.layout == Layout::kGptq) + carry;
      zero = static_cast<double>(sum % (1 << bits));
      carry = sum >> bits;
    }
  }
  return RoundedToBf16({scale * (code - zero), std::fabs(code - zero) * Bf16Error(scale)});
}

Expected StoredWeight(const MatrixSource& source, size_t index) {
  const WeightFormat& format = source.shape.format;
  const size_t group = format.group > 0 ? index / format.group : 0;
  if (source.layout == Layout::kGguf) return GgufWeight(source, index);
  switch (format.kind) {
    case WeightFormat::Kind::kDense:
      break;
    case WeightFormat::Kind::kTable:
      if (source.layout == Layout::kMxfp4) {
        return {source.table[FieldAt(source.data, 4, index)] *
                std::exp2(FieldAt(source.scales, 8, group) - 127.0)};
      }
      return TableWeight(source.table[TableCode(source.data, index)], Absmax(source, group));
    case WeightFormat::Kind::kAffine:
      return AffineWeight(format.bits, FieldAt(source.data, format.bits, index),
                          NumberAt(source.scales, format.type, group),
                          NumberAt(source.biases, format.type, group));
    case WeightFormat::Kind::kZeroPoint:
      return ZeroPointWeight(source, index / source.shape.columns, index % source.shape.columns);
    case WeightFormat::Kind::kSymmetric:
    case WeightFormat::Kind::kFp8:
      return ByteWeight(source, index / source.shape.columns, index % source.shape.columns);
    case WeightFormat::Kind::kNvfp4:
      return ExactWeight(kE2M1[FieldAt(source.data, 4, index)] *
                         E4M3(FieldAt(source.scales, 8, group)) * source.global_scale);
  }
  return {Round(DenseWeight(source, index), FloatType::kBf16)};
}

// quantize.h defines which codes are chosen; only their meaning is worked out here.
void QuantizeGroup(MatrixSource::Quantize quantize, const float* dense, float row_factor,
                   Expected* weights) {
  std::byte codes[kQuantizeGroup], scales[kQuantizeGroup / 16];
  const auto fill = [&](auto weight) {
    for (int i = 0; i < kQuantizeGroup; ++i) weights[i] = weight(i);
  };
  switch (quantize) {
    case MatrixSource::Quantize::kNo:
      break;
    case MatrixSource::Quantize::kNf4: {
      const double absmax = QuantizeNf4(dense, codes);
      return fill([&](int i) { return TableWeight(Nf4Value(TableCode(codes, i)), absmax); });
    }
    case MatrixSource::Quantize::kAffine4: {
      const AffineGroup group = QuantizeAffine4(dense, codes);
      return fill([&](int i) {
        return AffineWeight(4, FieldAt(codes, 4, i), ToFloat(group.scale), ToFloat(group.bias));
      });
    }
    case MatrixSource::Quantize::kFp8:
      QuantizeFp8(dense, row_factor, codes);
      return fill([&](int i) { return ExactWeight(E4M3(FieldAt(codes, 8, i)) * row_factor); });
    case MatrixSource::Quantize::kNvfp4:
      QuantizeNvfp4(dense, row_factor, codes, scales);
      return fill([&](int i) {
        return ExactWeight(kE2M1[FieldAt(codes, 4, i)] * E4M3(FieldAt(scales, 8, i / 16)) *
                           row_factor);
      });
  }
}

void QuantizeRow(MatrixSource::Quantize quantize, std::span<const float> dense, Expected* weights) {
  uint32_t largest = 0;
  for (const float weight : dense) largest = std::max(largest, MagnitudeBits(weight));
  const float factor = RowFactor(largest, quantize == MatrixSource::Quantize::kNvfp4);
  for (size_t i = 0; i < dense.size(); i += kQuantizeGroup) {
    QuantizeGroup(quantize, &dense[i], factor, weights + i);
  }
}

}  // namespace

Values Weights(const MatrixSource& source) {
  const size_t rows = source.shape.rows, columns = source.shape.columns;
  const std::vector<size_t> stored_rows = StoredIndices(source.stored_rows, rows),
                            stored_columns = StoredIndices(source.stored_columns, columns);
  Values weights(rows * columns);
  std::vector<float> dense(columns);
  for (size_t row = 0; row < rows; ++row) {
    const auto stored = [&](size_t i) {
      const auto [parts, part, by_column] = source.interleaving;
      const size_t whole_row = stored_rows[row] * parts + part;
      return by_column ? stored_columns[i] * rows * parts + whole_row
                       : whole_row * columns + stored_columns[i];
    };
    Expected* const line = &weights[row * columns];
    if (source.quantize == MatrixSource::Quantize::kNo) {
      for (size_t i = 0; i < columns; ++i) line[i] = StoredWeight(source, stored(i));
    } else {
      for (size_t i = 0; i < columns; ++i) dense[i] = DenseWeight(source, stored(i));
      QuantizeRow(source.quantize, dense, line);
    }
  }
  return weights;
}

Values Linear(const LinearParams& params, std::span<const Bf16> x, const Values& weights,
              std::span<const float> bias) {
  const size_t rows = params.matrix.rows, columns = params.matrix.columns;
  Values y;
  y.reserve(params.tokens * rows);
  for (size_t token = 0; token < params.tokens; ++token) {
    for (size_t row = 0; row < rows; ++row) {
      Sum sum;
      for (size_t column = 0; column < columns; ++column) {
        const double input = ToFloat(x[token * columns + column]);
        const Expected& weight = weights[row * columns + column];
        sum.Add(input * weight.value, std::fabs(input) * weight.tolerance);
      }
      if (params.has_bias) sum.Add(bias[row], 0);
      const Expected total = sum.Total(params.matrix.columns);
      y.push_back(params.output == FloatType::kBf16 ? RoundedToBf16(total) : total);
    }
  }
  return y;
}

Values Embedding(int columns, std::span<const int32_t> ids, std::span<const int32_t> recent,
                 const Values& weights) {
  Values y;
  for (const int32_t id : ids) {
    const int64_t row = id < 0 ? std::max(recent[-1 - id], 0) : id;
    y.insert(y.end(), weights.begin() + row * columns, weights.begin() + (row + 1) * columns);
  }
  return y;
}

}  // namespace nibble::reference
