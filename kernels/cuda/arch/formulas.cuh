// Arithmetic that a plain kernel and its fused form share, so that both round alike.
#pragma once

#include "kernels/cuda/arch/gate_formula.h"
#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/spec/rope_angle.h"

namespace nibble::cuda {

__device__ __forceinline__ float Sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// These keep NaN, which fminf and fmaxf would drop.
__device__ __forceinline__ float AtMost(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}
__device__ __forceinline__ float AtLeast(float x, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

// Returns activation(gate) * up.
__device__ __forceinline__ float Activate(const GateFormula& f, float gate, float up) {
  const float g = AtMost(gate, f.limit), u = AtLeast(AtMost(up, f.limit), -f.limit) + f.shift;
  return __fdividef(g, 1 + __expf(g * fmaf(f.cubic * g, g, f.linear))) * u;
}

__device__ __forceinline__ float4 AddWeighted(float4 sum, float weight, float4 term) {
  return {fmaf(weight, term.x, sum.x), fmaf(weight, term.y, sum.y), fmaf(weight, term.z, sum.z),
          fmaf(weight, term.w, sum.w)};
}

// Converts four bf16 values to fp32.
__device__ __forceinline__ float4 Widened(uint2 words) {
  const float2 first = Unpack(words.x), second = Unpack(words.y);
  return {first.x, first.y, second.x, second.y};
}
__device__ __forceinline__ float RoundedToBf16(float value) { return Unpack(Pack(0, value)).y; }
__device__ __forceinline__ float4 RoundedToBf16(float4 values) {
  return Widened({Pack(values.x, values.y), Pack(values.z, values.w)});
}

// Maps floats to unsigned integers that compare in the same order. Both zeros get the same key.
__device__ __forceinline__ uint32_t OrderedKey(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
__device__ __forceinline__ float FromOrderedKey(uint32_t key) {
  return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
}

__device__ __forceinline__ float InverseRms(float sum_of_squares, int count, float eps) {
  return rsqrtf(__fdividef(sum_of_squares, static_cast<float>(count)) + eps);
}

// The RoPE rotation of a pair with frequency `turns`. The fast sine and cosine err by less than
// 1e-6 on RopeAngle's range.
__device__ __forceinline__ float2 CosAndSin(uint64_t turns, int position) {
  float2 angle;
  __sincosf(RopeAngle(turns, position), &angle.y, &angle.x);
  return angle;
}
__device__ __forceinline__ void Rotate(float& first, float& second, float2 angle, float magnitude) {
  const float turned = fmaf(first, angle.x, -second * angle.y);
  second = fmaf(second, angle.x, first * angle.y) * magnitude;
  first = turned * magnitude;
}

}  // namespace nibble::cuda
