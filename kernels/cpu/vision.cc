// A vision tower's elementwise and row-wise kernels on the CPU. They are a small part of its time,
// so most are plain loops.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/cpu/kernels.h"

namespace nibble::cpu {

template <>
void Run(Context& context, const PatchesParams& p, const PatchesBuffers& b) {
  const int64_t side = p.side, line = 3 * side;
  context.ForEach(p.patches, side * line, [&](int64_t patch, int) {
    const PatchPlace place = b.places[patch];
    for (int64_t row = 0; row < side; ++row) {
      const uint8_t* x = &b.pixels[(place.row * side + row) * p.width * 3 + place.column * line];
      Bf16* y = &b.y[(patch * side + row) * line];
      for (int64_t i = 0; i < line; ++i) {
        y[i] = ToBf16(static_cast<float>(x[i]) * p.scale[i % 3] + p.shift[i % 3]);
      }
    }
  });
}

template <>
void Run(Context& context, const AddPositionsParams& p, const AddPositionsBuffers& b) {
  context.ForEach(p.patches, p.columns, [&](int64_t patch, int) {
    std::array<PositionTap, kPositionTaps> taps;
    for (int i = 0; i < kPositionTaps; ++i) taps[i] = TapOf(p, b.places[patch], i);
    Bf16* y = &b.y[patch * p.columns];
    for (int i = 0; i < p.columns; ++i) {
      float sum = ToFloat(y[i]);
      for (const auto& tap : taps) sum += tap.weight * ToFloat(b.table[tap.row * p.columns + i]);
      y[i] = ToBf16(sum);
    }
  });
}

template <>
void Run(Context& context, const LayerNormParams& p, const LayerNormBuffers& b) {
  context.ForEach(p.rows, p.columns, [&](int64_t row, int) {
    const std::span<const Bf16> x = b.x.subspan(row * p.columns, p.columns);
    double sum = 0, squares = 0;
    for (const Bf16 value : x) sum += ToFloat(value);
    const auto mean = static_cast<float>(sum / p.columns);
    for (const Bf16 value : x) squares += (ToFloat(value) - mean) * (ToFloat(value) - mean);
    const auto factor = static_cast<float>(1 / std::sqrt(squares / p.columns + p.eps));
    Bf16* y = &b.y[row * p.columns];
    for (int i = 0; i < p.columns; ++i) {
      y[i] = ToBf16((ToFloat(x[i]) - mean) * factor * b.weight[i] + b.bias[i]);
    }
  });
}

template <>
void Run(Context& context, const GeluParams& p, const GeluBuffers& b) {
  static const std::vector<Bf16> ones(Context::kRunElements, ToBf16(1));
  context.ForEachRun(p.elements, [&](int64_t first, int count) {
    Bf16* x = &b.x[first];
    if (!p.exact) return context.simd.gate(Activation::kGeluTanh, x, ones.data(), count, x);
    for (Bf16& element : std::span(x, count)) {
      const float value = ToFloat(element);
      element = ToBf16(value * std::erfc(-value / std::numbers::sqrt2_v<float>) / 2);
    }
  });
}

template <>
void Run(Context& context, const ClampParams& p, const ClampBuffers& b) {
  context.ForEachRun(p.elements, [&](int64_t first, int count) {
    for (int64_t i = first; i < first + count; ++i) {
      b.y[i] = ToBf16(std::clamp(ToFloat(b.x[i]), p.low, p.high));
    }
  });
}

template <>
void Run(Context& context, const AxialRopeParams& p, const AxialRopeBuffers& b) {
  const int pairs = p.parts * p.pairs, part_dim = p.head_dim / p.parts;
  const int64_t width = int64_t{p.heads} * p.head_dim;
  context.ReserveOwn<float>(2 * pairs);
  context.ForEach(p.tokens, width, [&](int64_t token, int thread) {
    float* cos = context.own[thread].Get<float>(2 * pairs);
    float* sin = cos + pairs;
    for (int pair = 0; pair < pairs; ++pair) {
      const float angle = RopeAngle(b.turns[pair], b.positions[token * p.axes + b.pair_axes[pair]]);
      cos[pair] = std::cos(angle) * p.magnitude;
      sin[pair] = std::sin(angle) * p.magnitude;
    }
    for (int64_t part = 0; part < p.heads * p.parts; ++part) {
      const int64_t first = part % p.parts * p.pairs;
      context.simd.rotate(cos + first, sin + first, p.pairs, p.distance,
                          &b.x[token * width + part * part_dim]);
    }
  });
}

template <>
void Run(Context& context, const PoolParams& p, const PoolBuffers& b) {
  context.ForEach(p.rows, int64_t{p.group} * p.columns, [&](int64_t row, int) {
    for (int i = 0; i < p.columns; ++i) {
      float sum = 0;
      for (int j = 0; j < p.group; ++j) sum += ToFloat(b.x[(row * p.group + j) * p.columns + i]);
      b.y[row * p.columns + i] =
          ToBf16(sum / static_cast<float>(p.group) * b.scale[i] + b.shift[i]);
    }
  });
}

}  // namespace nibble::cpu
