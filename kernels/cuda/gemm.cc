#include "kernels/cuda/gemm.h"

namespace nibble::cuda {
namespace {

using Launcher = cudaError_t (*)(const Queue&, const Gemm&, const GemmPlan&);

Launcher LauncherFor(TileFormat format) {
  if (format.rule == Rule::kDense) return LaunchGemmOf<Rule::kDense, 16, 0>;
  if (format.rule == Rule::kTable) {
    return format.groups == 1 ? LaunchGemmOf<Rule::kTable, 4, 1> : LaunchGemmOf<Rule::kTable, 4, 4>;
  }
  switch (format.bits) {
    case 2:
      return LaunchGemmOf<Rule::kAffine, 2, 2, false>;
    case 3:
      return LaunchGemmOf<Rule::kAffine, 3, 2, false>;
    case 4:
      return format.groups == 1 ? LaunchGemmOf<Rule::kAffine, 4, 1>
                                : LaunchGemmOf<Rule::kAffine, 4, 2>;
    case 5:
      return LaunchGemmOf<Rule::kAffine, 5, 2, false>;
    case 6:
      return LaunchGemmOf<Rule::kAffine, 6, 2, false>;
    default:
      return LaunchGemmOf<Rule::kAffine, 8, 2, false>;
  }
}

}  // namespace

cudaError_t LaunchGemm(const Queue& queue, const Gemm& gemm, const GemmPlan& plan) {
  return LauncherFor(gemm.matrix.format)(queue, gemm, plan);
}

}  // namespace nibble::cuda
