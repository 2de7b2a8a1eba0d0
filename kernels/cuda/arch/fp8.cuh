// Conversions between E4M3 and bf16 in registers.
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/arch/ptx.cuh"

namespace nibble::cuda {

// Returns ToE4M3 of both values, with the first in the low byte. NaN stays NaN.
__device__ __forceinline__ uint16_t PackE4M3(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
}

// Returns two bytes of `word` as a pair of bf16 values that are 2^120 times too small, subnormals
// included. The permutation extends each byte's sign over its half, and the other seven bits then
// move to the low end of bf16's exponent and the high end of its mantissa.
__device__ __forceinline__ uint32_t TinyE4M3Pair(uint32_t word, int first, int second) {
  return PermuteBytes(word, 0x8080 + first * 0x11 + second * 0x1100) << 4 & 0x87f087f0;
}

// Multiplies a pair by a power of two.
__device__ __forceinline__ uint32_t ScaledPair(uint32_t pair, float factor) {
  return AsWord(__hmul2(AsPair(pair), __float2bfloat162_rn(factor)));
}

}  // namespace nibble::cuda
