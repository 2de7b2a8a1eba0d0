// Several blocks that work on one row of logits, and pool their results through global memory.
#pragma once

#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {

inline constexpr int kTeamThreads = 1024, kMaxTeamBlocks = 32;

struct TeamLaunch {
  int blocks;          // In each team.
  uint2* boards;       // For each block, two of kTeamThreads.
  unsigned* arrivals;  // Two for each team.

  // The blocks wait for each other, so there are no more than multiprocessors. A team's size does
  // not depend on the rows, and so neither do its sums.
  static TeamLaunch Of(const Queue& queue, int wanted_blocks) {
    return {std::min({wanted_blocks, kMaxTeamBlocks, queue.limits.sm_count}),
            static_cast<uint2*>(queue.scratch), queue.arrivals};
  }
  Grid GridFor(const Queue& queue, int rows) const {
    return {dim3(std::min(rows, queue.limits.sm_count / blocks) * blocks), kTeamThreads};
  }
};

// Every thread of the team must make the same calls. Each gets the result.
class Team {
 public:
  __device__ explicit Team(const TeamLaunch& launch) : launch_(launch) {}

  __device__ int index() const { return blockIdx.x / launch_.blocks; }
  __device__ int count() const { return gridDim.x / launch_.blocks; }
  __device__ int thread() const { return blockIdx.x % launch_.blocks * kTeamThreads + threadIdx.x; }
  __device__ int threads() const { return launch_.blocks * kTeamThreads; }

  // In a fixed order, over the block alone and over the team. Combining with T{} must change
  // nothing.
  template <class T, class Combine>
  __device__ static T ReduceInBlock(T value, Combine combine) {
    __shared__ T of_warps[kTeamThreads / 32];
    value = OverLanes(value, combine);
    __syncthreads();
    if (LaneIndex() == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    return OverLanes(of_warps[LaneIndex()], combine);
  }
  template <class T, class Combine>
  __device__ T Reduce(T value, Combine combine) {
    value = ReduceInBlock(value, combine);
    if (launch_.blocks == 1) return value;
    if (threadIdx.x == 0) *reinterpret_cast<T*>(Board(blockIdx.x)) = value;
    Meet();
    const T* theirs = reinterpret_cast<const T*>(Board(index() * launch_.blocks + LaneIndex()));
    turn_ ^= 1;
    return OverLanes(LaneIndex() < launch_.blocks ? __ldcg(theirs) : T{}, combine);
  }

  // Over the threads that have this one's place in each block.
  __device__ uint2 SumAcross(uint2 counts) {
    if (launch_.blocks == 1) return counts;
    Board(blockIdx.x)[threadIdx.x] = counts;
    __syncthreads();
    Meet();
    uint2 sum{};
#pragma unroll 4
    for (int block = 0; block < launch_.blocks; ++block) {
      const uint2 theirs = __ldcg(Board(index() * launch_.blocks + block) + threadIdx.x);
      sum = {sum.x + theirs.x, sum.y + theirs.y};
    }
    turn_ ^= 1;
    return sum;
  }

 private:
  template <class T, class Combine>
  __device__ static T OverLanes(T value, Combine combine) {
    for (int step = 16; step > 0; step /= 2)
      value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
    return value;
  }

  // A block may be one meeting ahead of another, so boards and counters alternate.
  __device__ uint2* Board(int block) const {
    return launch_.boards + (2 * block + turn_) * kTeamThreads;
  }
  __device__ void Meet() const {
    if (threadIdx.x < 32) MeetBlocks(launch_.arrivals + 2 * index() + turn_, launch_.blocks);
    __syncthreads();
  }

  const TeamLaunch& launch_;
  int turn_ = 0;
};

}  // namespace nibble::cuda
