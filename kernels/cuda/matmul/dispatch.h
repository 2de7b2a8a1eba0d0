// The way from a format that is known at run time to the kernels that were compiled for it.
#pragma once

#include "kernels/cuda/matmul/gemm.h"

namespace nibble::cuda {

// The QMM kernels take minutes to compile, so the build generates this many translation supertiles
// for each of the two, from shard.cu.in. Shard s has the rows of kKernelFormats that are s mod
// kShards.
inline constexpr int kShards = 5;

template <int kShard, class Plan>
cudaError_t LaunchShard(const Queue& queue, const Gemm& gemm, const Plan& plan);

cudaError_t LaunchGemv(const Queue& queue, const Gemm& gemm, const GemvPlan& plan);

// Each kernel's file specializes this for its plan, with a function Run<kIndex>(queue, gemm, plan)
// that launches the kernel for that row of kKernelFormats.
template <class Plan>
struct Launcher;

// Compiles every kStep'th row of kKernelFormats from kIndex on, and launches row `index`.
template <int kIndex, int kStep, class Plan>
cudaError_t LaunchRow(int index, const Queue& queue, const Gemm& gemm, const Plan& plan) {
  if constexpr (kIndex + kStep < kKernelFormatCount) {
    if (index > kIndex) return LaunchRow<kIndex + kStep, kStep>(index, queue, gemm, plan);
  }
  return Launcher<Plan>::template Run<kIndex>(queue, gemm, plan);
}

}  // namespace nibble::cuda
