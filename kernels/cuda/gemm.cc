#include "kernels/cuda/gemm.h"

namespace nibble::cuda {
namespace {

using Launcher = cudaError_t (*)(const Queue&, const Gemm&, const GemmPlan&);

template <Rule kRule, int kBits, int kMaxGroups, bool kFixedGroups = true>
cudaError_t LaunchOf(const Queue& queue, const Gemm& gemm, const GemmPlan& plan) {
  return plan.kind == GemmKind::kMma
             ? LaunchGemmOf<kRule, kBits, kMaxGroups, kFixedGroups>(queue, gemm, plan)
             : LaunchQmmOf<kRule, kBits, kMaxGroups, kFixedGroups>(queue, gemm, plan);
}

Launcher LauncherFor(TileFormat format) {
  if (format.rule == Rule::kDense) return LaunchOf<Rule::kDense, 16, 0>;
  if (format.rule == Rule::kTable) {
    return format.groups == 1 ? LaunchOf<Rule::kTable, 4, 1> : LaunchOf<Rule::kTable, 4, 4>;
  }
  switch (format.bits) {
    case 2:
      return LaunchOf<Rule::kAffine, 2, 2, false>;
    case 3:
      return LaunchOf<Rule::kAffine, 3, 2, false>;
    case 4:
      return format.groups == 1 ? LaunchOf<Rule::kAffine, 4, 1> : LaunchOf<Rule::kAffine, 4, 2>;
    case 5:
      return LaunchOf<Rule::kAffine, 5, 2, false>;
    case 6:
      return LaunchOf<Rule::kAffine, 6, 2, false>;
    default:
      return LaunchOf<Rule::kAffine, 8, 2, false>;
  }
}

}  // namespace

cudaError_t LaunchGemm(const Queue& queue, const Gemm& gemm, const GemmPlan& plan) {
  if (plan.kind == GemmKind::kVector) return LaunchGemv(queue, gemm, plan);
  return LauncherFor(gemm.matrix.format)(queue, gemm, plan);
}

}  // namespace nibble::cuda
