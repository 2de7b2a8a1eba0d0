// The elementwise and row-wise kernels on the CPU. They divide the work among threads, and simd.h
// has their inner loops.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/cpu/kernels.h"
#include "kernels/spec/stored.h"

namespace nibble::cpu {
namespace {

template <class T>
void Put(std::span<std::byte> array, int64_t index, T value) {
  std::memcpy(&array[index * sizeof(T)], &value, sizeof(T));
}

}  // namespace

template <>
void Run(Context& context, const ConvertParams& params, const ConvertBuffers& buffers) {
  context.ForEachRun(params.elements, [&](int64_t first, int count) {
    for (int64_t i = first; i < first + count; ++i) {
      const float value = FloatAt(buffers.x.data(), params.from, i);
      if (params.to == FloatType::kBf16) Put(buffers.y, i, ToBf16(value));
      if (params.to == FloatType::kF16) Put(buffers.y, i, ToF16(value));
      if (params.to == FloatType::kF32) Put(buffers.y, i, value);
    }
  });
}

template <>
void Run(Context& context, const RmsNormParams& params, const RmsNormBuffers& buffers) {
  const float* weight = params.weighted ? buffers.weight.data() : nullptr;
  context.ForEach(params.rows, params.columns, [&](int64_t row, int) {
    const int64_t first = row * params.columns;
    context.simd.rms_norm(&buffers.x[first], weight, params.columns, params.eps, &buffers.y[first]);
  });
}

template <>
void Run(Context& context, const GatedActivationParams& params,
         const GatedActivationBuffers& buffers) {
  context.ForEachRun(params.output_elements(), [&](int64_t first, int count) {
    context.simd.gate(params.activation, &buffers.gate[first], &buffers.up[first], count,
                      &buffers.y[first]);
  });
}

template <>
void Run(Context& context, const SigmoidGateParams& params, const SigmoidGateBuffers& buffers) {
  context.ForEach(int64_t{params.rows} * params.groups, params.columns, [&](int64_t index, int) {
    const Bf16* gate = &buffers.gate[index / params.groups * params.row_stride +
                                     index % params.groups * params.group_stride];
    Bf16* y = &buffers.y[index * params.columns];
    for (int64_t i = 0; i < params.columns; ++i) {
      y[i] = ToBf16(ToFloat(y[i]) / (1 + std::exp(-ToFloat(gate[i * params.column_stride]))));
    }
  });
}

template <>
void Run(Context& context, const AddParams& params, const AddBuffers& buffers) {
  context.ForEachRun(params.output_elements(), [&](int64_t first, int count) {
    context.simd.add(&buffers.x[first], count, params.x_scale, params.scale, &buffers.y[first]);
  });
}

template <>
void Run(Context& context, const SoftCapParams& params, const SoftCapBuffers& buffers) {
  context.ForEachRun(params.output_elements(), [&](int64_t first, int count) {
    context.simd.soft_cap(params.cap, count, &buffers.logits[first]);
  });
}

template <>
void Run(Context& context, const GatherParams& params, const GatherBuffers& buffers) {
  const int64_t columns = params.columns;
  context.ForEach(params.output_rows, columns, [&](int64_t row, int) {
    std::copy_n(&buffers.x[buffers.indices[row] * columns], columns, &buffers.y[row * columns]);
  });
}

template <>
void Run(Context& context, const CopyRowsParams& params, const CopyRowsBuffers& buffers) {
  context.ForEach(params.rows, params.columns, [&](int64_t row, int) {
    const int64_t source = buffers.sources.empty() ? row : buffers.sources[row];
    const int64_t target = buffers.targets.empty() ? row : buffers.targets[row];
    if (source < 0) return;
    std::copy_n(&buffers.x[source * params.x_pitch], params.columns,
                &buffers.y[target * params.y_pitch]);
  });
}

template <>
void Run(Context& context, const RopeParams& params, const RopeBuffers& buffers) {
  const Rotation& rotation = params.rotation;
  const int pairs = rotation.rotary_dim / 2;
  const int64_t width = params.heads * rotation.head_dim;
  context.ReserveOwn<float>(2 * pairs);
  context.ForEach(params.tokens, width, [&](int64_t token, int thread) {
    float* cos = context.own[thread].Get<float>(2 * pairs);
    float* sin = cos + pairs;
    const float magnitude = rotation.magnitude * params.factor.At(buffers.positions[token]);
    for (int pair = 0; pair < pairs; ++pair) {
      const float angle = RopeAngle(buffers.turns[pair], buffers.positions[token]);
      cos[pair] = std::cos(angle) * magnitude;
      sin[pair] = std::sin(angle) * magnitude;
    }
    Bf16* y = &buffers.y[token * width];
    if (buffers.x.data() != buffers.y.data()) std::copy_n(&buffers.x[token * width], width, y);
    for (int head = 0; head < params.heads; ++head) {
      context.simd.rotate(cos, sin, pairs, rotation.pairing_dim / 2, y + head * rotation.head_dim);
    }
  });
}

}  // namespace nibble::cpu
