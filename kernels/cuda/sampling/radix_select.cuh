// Finds the cut-off of top-k or top-p without sorting, by radix selection on the values'
// OrderedKeys.
//
// Three passes fix the key's digits, of 11, 11 and 10 bits, from the highest. A pass builds a
// histogram of the next digit over the candidates that match the digits so far, and finds the bin
// in which the running weight from the top reaches what is still needed. Weights are integers, so
// the order of the atomic additions cannot change the result.
#pragma once

#include "kernels/cuda/sampling/candidates.cuh"

namespace nibble::cuda {

// Returns the highest value v such that the candidates with values of v or more weigh at least
// needed(total weight). A candidate weighs weigh(value).
template <class Weigh, class Needed>
__device__ __forceinline__ float Threshold(const Candidates& candidates, Weigh weigh,
                                           Needed needed) {
  constexpr int kBins = 2 * kSamplerThreads;
  __shared__ __align__(8) uint32_t bins[kBins];  // Bin 0 is the highest digit.
  __shared__ uint32_t of_warps[kSamplerThreads / 32], found_digit, found_need;
  uint32_t prefix = 0, need = 0;
#pragma unroll 1
  for (int above_bits = 32; above_bits > 0; above_bits -= 11) {
    const int shift = max(0, above_bits - 11);
    uint2& own_bins = reinterpret_cast<uint2*>(bins)[threadIdx.x];
    own_bins = {};
    __syncthreads();
    candidates.ForEach([&](float value, int) {
      const uint32_t digit = (OrderedKey(value) ^ prefix) >> shift;
      if (digit >> (above_bits - shift) != 0) return;
      if (const uint32_t weight = weigh(value)) atomicAdd(&bins[kBins - 1 - digit], weight);
    });
    __syncthreads();

    // Each thread takes two bins. A scan over the block gives it the weight of all the bins above
    // them.
    const uint2 pooled = candidates.group().SumAcross(own_bins);
    const uint32_t mine[] = {pooled.x, pooled.y}, sum = pooled.x + pooled.y;
    const uint32_t through_mine = LanePrefixSum(sum);
    if (LaneIndex() == 31) of_warps[threadIdx.x / 32] = through_mine;
    __syncthreads();
    const uint32_t of_warp = of_warps[LaneIndex()], total = LaneSum(of_warp);
    uint32_t above = LaneSum(LaneIndex() < threadIdx.x / 32 ? of_warp : 0) + through_mine - sum;
    if (above_bits == 32) need = min(max(needed(total), 1u), total);
    for (int i = 0; i < 2; above += mine[i++]) {
      if (above < need && above + mine[i] >= need) {
        found_digit = kBins - 1 - (2 * threadIdx.x + i);
        found_need = need - above;
      }
    }
    __syncthreads();
    prefix |= found_digit << shift;
    need = found_need;
  }
  return FromOrderedKey(prefix);
}

}  // namespace nibble::cuda
