// Reads single weights out of the formats of weights.h, on the host or in a repacking kernel.
#pragma once

#include <cstdint>
#include <cstring>

#include "base/float16.h"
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

// The pointers of a MatrixSource. `index` is row * columns + column throughout.
struct StoredMatrix {
  MatrixShape shape;
  const std::byte *data = nullptr, *scales = nullptr, *biases = nullptr;
  const std::byte *nested_absmax = nullptr, *nested_table = nullptr;  // Null unless nested.
  float nested_offset = 0;

  // Of a source that is neither random nor still to be quantized.
  static StoredMatrix Of(const MatrixSource& source) {
    StoredMatrix stored{source.shape, source.data.data(), source.scales.data(),
                        source.biases.data()};
    if (source.nested) {
      stored.nested_absmax = source.nested->absmax.data();
      stored.nested_table = source.nested->table.data();
      stored.nested_offset = source.nested->offset;
    }
    return stored;
  }

  NIBBLE_HD float Dense(int64_t index) const { return FloatAt(data, shape.format.type, index); }

  // bitsandbytes puts the first of two codes in the high nibble; MLX writes a little-endian stream.
  NIBBLE_HD uint32_t Code(int64_t index) const {
    const auto byte = [&](int64_t at) { return static_cast<uint32_t>(data[at]); };
    if (shape.format.kind == WeightFormat::Kind::kTable) {
      return index % 2 ? byte(index / 2) & 15 : byte(index / 2) >> 4;
    }
    const int bits = shape.format.bits;
    const int64_t first = index * bits;
    const int shift = static_cast<int>(first % 8);
    const uint32_t window = byte(first / 8) | (shift + bits > 8 ? byte(first / 8 + 1) << 8 : 0);
    return window >> shift & ((1u << bits) - 1);
  }

  NIBBLE_HD float Scale(int64_t index) const {
    const int64_t group = index / shape.format.group;
    if (nested_table == nullptr) return FloatAt(scales, shape.format.type, group);
    return FloatAt(nested_table, FloatType::kF32, static_cast<int64_t>(scales[group])) *
               FloatAt(nested_absmax, FloatType::kF32, group / 256) +
           nested_offset;
  }

  NIBBLE_HD float Bias(int64_t index) const {
    return FloatAt(biases, shape.format.type, index / shape.format.group);
  }
};

}  // namespace nibble
