// The way from a format that is known at run time to the kernels that were compiled for it.
#pragma once

#include "kernels/cuda/matmul/gemm.h"

namespace nibble::cuda {

// The kernels take minutes to compile, so the build generates this many translation units for each
// of the three, from shard.cu.in. The last has the mixed kernels, and the others take the rows of
// kOwnKernelFormats in turn.
inline constexpr int kShards = 4;

constexpr int ShardOf(int kernels) {
  return kernels == kMixedKernels ? kShards - 1 : kernels % (kShards - 1);
}

template <int kShard, class Plan>
cudaError_t LaunchShard(const Queue& queue, const Gemm& gemm, const Plan& plan);

// Each kernel's file specializes this for its plan, with a function Run<kIndex>(queue, gemm, plan)
// that launches the kernel for that value of TiledMatrix::kernels.
template <class Plan>
struct Launcher;

// Compiles the shard's kernels from kIndex on, and launches the matrix's.
template <int kShard, int kIndex = 0, class Plan>
cudaError_t LaunchInShard(const Queue& queue, const Gemm& gemm, const Plan& plan) {
  if constexpr (ShardOf(kIndex) == kShard) {
    if (gemm.matrix.kernels == kIndex) {
      return Launcher<Plan>::template Run<kIndex>(queue, gemm, plan);
    }
  }
  if constexpr (kIndex < kMixedKernels) {
    return LaunchInShard<kShard, kIndex + 1>(queue, gemm, plan);
  } else {
    return cudaErrorInvalidValue;
  }
}

}  // namespace nibble::cuda
