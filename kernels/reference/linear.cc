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

Expected StoredWeight(const MatrixSource& source, size_t index) {
  const WeightFormat& format = source.shape.format;
  if (format.kind == WeightFormat::Kind::kDense) {
    return {Round(DenseWeight(source, index), FloatType::kBf16)};
  }
  const size_t group = index / format.group;
  if (format.kind == WeightFormat::Kind::kTable) {
    return TableWeight(source.table[TableCode(source.data, index)], Absmax(source, group));
  }
  return AffineWeight(format.bits, FieldAt(source.data, format.bits, index),
                      NumberAt(source.scales, format.type, group),
                      NumberAt(source.biases, format.type, group));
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
    const int64_t row = id < 0 ? recent[-1 - id] : id;
    y.insert(y.end(), weights.begin() + row * columns, weights.begin() + (row + 1) * columns);
  }
  return y;
}

}  // namespace nibble::reference
