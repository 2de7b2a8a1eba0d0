#include "kernels/reference/linear.h"

#include "kernels/reference/elementwise.h"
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
  const auto [kind, type, bits, group_size] = source.shape.format;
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
  }
  return {Round(DenseWeight(source, index), FloatType::kBf16)};
}

// quantize.h defines which codes are chosen; only their meaning is worked out here.
void QuantizeGroup(const MatrixSource& source, size_t first, Values& weights) {
  float dense[kQuantizeGroup];
  for (int i = 0; i < kQuantizeGroup; ++i) dense[i] = DenseWeight(source, first + i);
  std::byte codes[kQuantizeGroup / 2];
  if (source.quantize == MatrixSource::Quantize::kNf4) {
    const double absmax = QuantizeNf4(dense, codes);
    for (int i = 0; i < kQuantizeGroup; ++i) {
      weights[first + i] = TableWeight(Nf4Value(TableCode(codes, i)), absmax);
    }
    return;
  }
  const AffineGroup group = QuantizeAffine4(dense, codes);
  for (int i = 0; i < kQuantizeGroup; ++i) {
    weights[first + i] =
        AffineWeight(4, FieldAt(codes, 4, i), ToFloat(group.scale), ToFloat(group.bias));
  }
}

}  // namespace

Values Weights(const MatrixSource& source) {
  Values weights(static_cast<size_t>(source.shape.rows) * source.shape.columns);
  if (source.quantize == MatrixSource::Quantize::kNo) {
    for (size_t i = 0; i < weights.size(); ++i) weights[i] = StoredWeight(source, i);
  } else {
    for (size_t i = 0; i < weights.size(); i += kQuantizeGroup) QuantizeGroup(source, i, weights);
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
