#pragma once

#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/matmul/gemm.h"

namespace nibble::cuda {

// Eight columns of the residual stream, from some token on, for the thread that writes them with
// their NormOutput. An even lane and the next have one tile's rows between them.
class ResidualChunks {
 public:
  __device__ ResidualChunks(const Gemm& gemm, int token, int column)
      : gemm_(gemm), first_(static_cast<size_t>(token) * gemm.matrix.rows + column) {
    const float* weight = gemm.epilogue.next_norm.weight;
    if (weight != nullptr) weight_ = *reinterpret_cast<const Values<float, 8>*>(weight + column);
  }

  __device__ uint4 Load(int line) const {
    return *reinterpret_cast<const uint4*>(residual() + At(line));
  }

  // A whole warp calls this. It adds up the squares in the order of RowEpilogue.
  __device__ __forceinline__ void StoreIf(bool stores, int line,
                                          const Values<uint32_t, 4>& pairs) const {
    using Chunk = Values<uint32_t, 4>;
    const NormOutput& norm = gemm_.epilogue.next_norm;
    if (stores) *reinterpret_cast<Chunk*>(residual() + At(line)) = pairs;
    if (norm.weight == nullptr) return;
    Chunk scaled;
    float squares[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 h = Unpack(pairs[i]);
      scaled[i] = Pack(h.x * weight_[2 * i], h.y * weight_[2 * i + 1]);
      squares[i] = fmaf(h.x, h.x, h.y * h.y);
    }
    const bool odd = LaneIndex() % 2;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      sum += (odd ? squares[i + 2] : squares[i]) +
             __shfl_xor_sync(kAllLanes, odd ? squares[i] : squares[i + 2], 1);
    }
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    if (stores) *reinterpret_cast<Chunk*>(norm.scaled + At(line)) = scaled;
    if (stores && !odd) norm.squares[At(line) / kColumnsPerSquare] = sum;
  }

 private:
  __device__ Bf16* residual() const { return static_cast<Bf16*>(gemm_.epilogue.y); }
  __device__ size_t At(int line) const { return first_ + line * gemm_.matrix.rows; }

  const Gemm& gemm_;
  const size_t first_;
  Values<float, 8> weight_{};
};

}  // namespace nibble::cuda
