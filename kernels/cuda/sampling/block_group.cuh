// A group of blocks that works on one row of logits together, like a thread block cluster but on
// any GPU. For a reduction, each block writes its result to global memory, the blocks meet at a
// counter, and each then reads and combines all the results in the same order.
#pragma once

#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {

inline constexpr int kSamplerThreads = 1024, kMaxGroupBlocks = 32;

struct GroupLaunch {
  int blocks;          // The blocks of each group.
  uint2* exchange;     // [block][parity][kSamplerThreads]
  unsigned* arrivals;  // [group][parity]

  // Blocks spin while they wait for each other, so the grid never has more of them than there are
  // SMs. A group's size does not depend on the batch, and so neither does the order of its sums.
  static GroupLaunch Of(const Queue& queue, int wanted_blocks) {
    return {std::min({wanted_blocks, kMaxGroupBlocks, queue.limits.sm_count}),
            static_cast<uint2*>(queue.scratch), queue.arrivals};
  }
  Grid GridFor(const Queue& queue, int rows) const {
    return {dim3(std::min(rows, queue.limits.sm_count / blocks) * blocks), kSamplerThreads};
  }
};

// Every thread of the group must make the same calls, and every thread gets each result.
class BlockGroup {
 public:
  __device__ explicit BlockGroup(const GroupLaunch& launch) : launch_(launch) {}

  // This group's index among the grid's count() groups, and this thread's among the group's
  // threads().
  __device__ int index() const { return blockIdx.x / launch_.blocks; }
  __device__ int count() const { return gridDim.x / launch_.blocks; }
  __device__ int thread() const {
    return blockIdx.x % launch_.blocks * kSamplerThreads + threadIdx.x;
  }
  __device__ int threads() const { return launch_.blocks * kSamplerThreads; }

  // These reduce in a fixed order, over the block and over the whole group. T{} must be the
  // identity of `combine`.
  template <class T, class Combine>
  __device__ static T ReduceInBlock(T value, Combine combine) {
    __shared__ T of_warps[kSamplerThreads / 32];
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
    if (threadIdx.x == 0) *reinterpret_cast<T*>(ExchangeOf(blockIdx.x)) = value;
    Meet();
    const T* theirs =
        reinterpret_cast<const T*>(ExchangeOf(index() * launch_.blocks + LaneIndex()));
    parity_ ^= 1;
    return OverLanes(LaneIndex() < launch_.blocks ? __ldcg(theirs) : T{}, combine);
  }

  // Sums over the threads that have this thread's index in each of the group's blocks.
  __device__ uint2 SumAcross(uint2 counts) {
    if (launch_.blocks == 1) return counts;
    ExchangeOf(blockIdx.x)[threadIdx.x] = counts;
    __syncthreads();
    Meet();
    uint2 sum{};
#pragma unroll 4
    for (int block = 0; block < launch_.blocks; ++block) {
      const uint2 theirs = __ldcg(ExchangeOf(index() * launch_.blocks + block) + threadIdx.x);
      sum = {sum.x + theirs.x, sum.y + theirs.y};
    }
    parity_ ^= 1;
    return sum;
  }

 private:
  template <class T, class Combine>
  __device__ static T OverLanes(T value, Combine combine) {
    for (int step = 16; step > 0; step /= 2)
      value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
    return value;
  }

  // A block may start the next reduction while another still reads this one, so the exchange memory
  // and the counter alternate between two copies.
  __device__ uint2* ExchangeOf(int block) const {
    return launch_.exchange + (2 * block + parity_) * kSamplerThreads;
  }
  __device__ void Meet() const {
    if (threadIdx.x < 32) MeetBlocks(launch_.arrivals + 2 * index() + parity_, launch_.blocks);
    __syncthreads();
  }

  const GroupLaunch& launch_;
  int parity_ = 0;
};

}  // namespace nibble::cuda
