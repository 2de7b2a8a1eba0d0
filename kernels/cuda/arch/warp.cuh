// Lane and warp indices, reductions over a warp, and barriers among warps and among blocks.
#pragma once

namespace nibble::cuda {

inline constexpr unsigned kAllLanes = ~0u;

__device__ __forceinline__ int LaneIndex() { return threadIdx.x % 32; }
// Tells the compiler that a value is the same in every lane, so that it may use a uniform register.
__device__ __forceinline__ int Uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ __forceinline__ int WarpIndex() { return Uniform(threadIdx.x / 32); }

// These reduce over each aligned group of kLanes lanes, and give every lane its group's result. The
// whole warp must call them.
template <int kLanes = 32, class T>
__device__ __forceinline__ T LaneSum(T value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}
// Gives lanes 8i to 8i + 7 the LaneSum of values[i], with the same bits, in one chain of shuffles.
__device__ __forceinline__ float LaneSumsOfFour(const float (&values)[4]) {
  const auto halve = [](int step, float lower, float upper) {
    const bool is_upper = LaneIndex() & step;
    return (is_upper ? upper : lower) + __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, step);
  };
  const float even = halve(16, values[0], values[2]), odd = halve(16, values[1], values[3]);
  return LaneSum<8>(halve(8, even, odd));
}
template <int kLanes = 32>
__device__ __forceinline__ float LaneMax(float value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}
// An inclusive scan: the sum of this lane's value and those of all lower lanes.
__device__ __forceinline__ int LanePrefixSum(int value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, step);
    if (LaneIndex() >= step) value += below;
  }
  return value;
}

// Named barriers, for `threads` threads in whole warps. Barrier 0 belongs to __syncthreads.
// ArriveAt counts the caller without making it wait.
template <int kBarrier>
__device__ __forceinline__ void SyncThreadsAt(int threads) {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "r"(threads) : "memory");
}
template <int kBarrier>
__device__ __forceinline__ void ArriveAt(int threads) {
  asm volatile("bar.arrive %0, %1;" ::"n"(kBarrier), "r"(threads) : "memory");
}

// A barrier among `count` blocks, which must all be resident. One warp of each block calls it. What
// the blocks wrote earlier can then be read through __ldcg. The counter counts arrivals and then
// departures, and wraps to zero at the last departure.
__device__ __forceinline__ void MeetBlocks(unsigned* counter, int count) {
  if (LaneIndex() == 0) asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(counter) : "memory");
  unsigned arrived;
  do {
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(arrived) : "l"(counter) : "memory");
  } while (__any_sync(kAllLanes, arrived < count));
  if (LaneIndex() == 0) {
    asm volatile("red.relaxed.gpu.inc.u32 [%0], %1;" ::"l"(counter), "r"(2 * count - 1) : "memory");
  }
}

}  // namespace nibble::cuda
