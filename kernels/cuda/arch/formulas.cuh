// Arithmetic that a plain kernel and its fused form share, so that both round alike.
#pragma once

#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/spec/rope_angle.h"

namespace nibble::cuda {

__device__ __forceinline__ float Sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
__device__ __forceinline__ float Silu(float x) { return __fdividef(x, 1 + __expf(-x)); }

// GELU in its tanh form, or with the same instructions SiLU, whose bits are then Silu's. It
// computes (1 + tanh u) / 2 as sigmoid(2u), which cannot cancel.
__device__ __forceinline__ float GeluOrSilu(bool gelu, float x) {
  const float cubic = gelu ? -1.59576912f * 0.044715f : 0, linear = gelu ? -1.59576912f : -1;
  return __fdividef(x, 1 + __expf(x * fmaf(cubic * x, x, linear)));
}
__device__ __forceinline__ float Gelu(float x) { return GeluOrSilu(true, x); }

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
