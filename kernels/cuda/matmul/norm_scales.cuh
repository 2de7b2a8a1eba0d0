// The second half of a deferred norm: from a token's sums of squares to its norm scale.
#pragma once

#include "kernels/cuda/arch/formulas.cuh"
#include "kernels/cuda/matmul/gemm.h"

namespace nibble::cuda {

// A team of this many lanes adds up each token, so that every kernel sums in the same order.
inline constexpr int kNormLanes = 16;

__device__ __forceinline__ float SumOf(float4 four) {
  return (four.x + four.y) + (four.z + four.w);
}

// Fills scales[0, tokens) with the norm scale of row row_of(token) of x. The caller is thread
// `thread` of `threads`, which are whole warps. A thread has kLoads loads in flight for each of
// kBatch tokens.
template <int kBatch, int kLoads = 4, class RowOf>
__device__ void ComputeNormScales(const Gemm& gemm, int tokens, RowOf row_of, int thread,
                                  int threads, float* scales) {
  const int vectors = gemm.matrix.columns / kColumnsPerSquare / 4;
  const int team = thread / kNormLanes, teams = threads / kNormLanes;
  for (int first = team; first - team % 2 < tokens; first += kBatch * teams) {
    float sums[kBatch] = {};
#pragma unroll 1
    for (int start = thread % kNormLanes; start < vectors; start += kLoads * kNormLanes) {
      float4 loaded[kBatch][kLoads] = {};
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (first + b * teams >= tokens) break;
        const auto* squares = reinterpret_cast<const float4*>(gemm.norm.squares) +
                              static_cast<size_t>(row_of(first + b * teams)) * vectors + start;
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          if (start + i * kNormLanes < vectors) loaded[b][i] = __ldcg(squares + i * kNormLanes);
        }
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        for (const float4& four : loaded[b]) sums[b] += SumOf(four);
      }
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const float sum = LaneSum<kNormLanes>(sums[b]);
      if (first + b * teams < tokens && thread % kNormLanes == 0) {
        scales[first + b * teams] = InverseRms(sum, gemm.matrix.columns, gemm.norm.eps);
      }
    }
  }
}

// ComputeNormScales for one warp and one row of x. The constructor works out the addresses, and may
// precede the PDL wait.
class WarpNormScale {
 public:
  __device__ WarpNormScale(const Gemm& gemm, int row) : gemm_(gemm) {
    const int vectors = gemm.matrix.columns / kColumnsPerSquare / 4;
    const int first = LaneIndex() % kNormLanes;
    squares_ = Opaque(reinterpret_cast<const float4*>(gemm.norm.squares) + row * vectors + first);
    vectors_ = Opaque(vectors - first);
  }

  // Returns the scale, which is 1 for a product without a norm.
  __device__ float Compute() const {
    if (gemm_.norm.squares == nullptr) return 1;
    constexpr int kLoads = 4;
    float sum = 0;
    const float4* from = squares_;
#pragma unroll 1
    for (int left = vectors_; left > 0; left -= kLoads * kNormLanes, from += kLoads * kNormLanes) {
      float4 loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        loaded[i] = i * kNormLanes < left ? __ldcg(from + i * kNormLanes) : float4{};
      for (const float4& four : loaded) sum += SumOf(four);
    }
    return InverseRms(LaneSum<kNormLanes>(sum), gemm_.matrix.columns, gemm_.norm.eps);
  }

 private:
  const Gemm& gemm_;
  const float4* squares_;  // This lane's first vector of the row.
  int vectors_;            // The row's vectors from that one on.
};

}  // namespace nibble::cuda
