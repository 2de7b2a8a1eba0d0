// Arithmetic that a plain kernel and its fused form share.
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/spec/rope_angle.h"

namespace nibble::cuda {

__device__ __forceinline__ float Silu(float x) { return __fdividef(x, 1 + __expf(-x)); }

__device__ __forceinline__ float InverseRms(float sum_of_squares, int count, float eps) {
  return rsqrtf(__fdividef(sum_of_squares, static_cast<float>(count)) + eps);
}

// The fast sine and cosine err by under 1e-6 on RopeAngle's range.
__device__ __forceinline__ void Rotate(float& first, float& second, uint64_t turns, int position,
                                       float magnitude) {
  float sin, cos;
  __sincosf(RopeAngle(turns, position), &sin, &cos);
  const float turned = first * cos - second * sin;
  second = (second * cos + first * sin) * magnitude;
  first = turned * magnitude;
}

}  // namespace nibble::cuda
