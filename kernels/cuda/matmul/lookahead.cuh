#pragma once

#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/matmul/lookahead.h"

namespace nibble::cuda {

// One warp of every block of the grid calls this.
__device__ __forceinline__ void FetchAhead(const Lookahead& ahead) {
#pragma unroll 1
  for (int i = blockIdx.x + LaneIndex() * gridDim.x; i < ahead.chunks; i += 32 * gridDim.x) {
    PrefetchToL2(ahead.data + static_cast<size_t>(i) * ahead.stride, Lookahead::kChunkBytes);
  }
}

}  // namespace nibble::cuda
