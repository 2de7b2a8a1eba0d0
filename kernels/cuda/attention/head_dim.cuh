// What the attention kernels share about the size of a head, and about what a query sees. Each
// kernel is a template on kDim, the head size rounded up to 64, 128, 256 or 512. The padding is
// zeros, and exists only in shared memory and registers.
#pragma once

#include <type_traits>

#include "base/math.h"
#include "kernels/cuda/attention/attention.h"

namespace nibble::cuda {

// Calls `launch` with kDim as a std::integral_constant.
template <class Launcher>
cudaError_t WithPaddedDim(int head_dim, Launcher launch) {
  if (head_dim <= 64) return launch(std::integral_constant<int, 64>());
  if (head_dim <= 128) return launch(std::integral_constant<int, 128>());
  if (head_dim <= 256) return launch(std::integral_constant<int, 256>());
  return launch(std::integral_constant<int, 512>());
}

// A warp's registers hold at most 256 elements of a head's output. A wider head's output is cut
// into slices of 128 elements. Each slice goes to another block, which computes all the scores
// again.
template <int kDim>
inline constexpr int kSliceDim = kDim <= 256 ? kDim : 128;
template <int kDim>
__host__ __device__ int SliceCount(const Attention& a) {
  return kSliceDim<kDim> == kDim ? 1 : CeilDiv(a.cache.head_dim, kSliceDim<kDim>);
}

// The first position in the sliding window of a query at `position`.
__device__ __forceinline__ int FirstVisible(const Attention& a, int position) {
  return a.window > 0 ? max(0, position - a.window + 1) : 0;
}

// The running maximum before any key has been seen. It is finite, so that the difference of two
// maxima is never NaN.
inline constexpr float kNoScore = -1e30f;

}  // namespace nibble::cuda
