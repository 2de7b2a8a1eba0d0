#include "kernels/cuda/matmul/gemm.h"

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
    if (format.groups == 4) return LaunchOf<Rule::kTable, 4, 4>;
    return format.groups == 1 ? LaunchOf<Rule::kTable, 4, 1> : LaunchOf<Rule::kTable, 4, 2>;
  }
  if (format.rule == Rule::kZeroPoint) {
    if (format.bits == 8) return LaunchOf<Rule::kZeroPoint, 8, 2, false>;
    return format.groups == 1 ? LaunchOf<Rule::kZeroPoint, 4, 1> : LaunchOf<Rule::kZeroPoint, 4, 2>;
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

Gemm Gemm::Part(size_t first_token, int count, size_t x_pitch) const {
  Gemm part = *this;
  part.tokens = count;
  const auto skip = [first_token](auto*& array, size_t width) {
    if (array != nullptr) array += first_token * width;
  };
  Epilogue& e = part.epilogue;
  size_t y_width = matrix.rows;
  if (e.kind == Epilogue::Kind::kGated) y_width /= 2;
  if (e.kind == Epilogue::Kind::kQkv)
    y_width = static_cast<size_t>(e.query_heads) * e.cache.head_dim;
  auto* y = static_cast<std::byte*>(e.y);
  skip(y, y_width * (e.kind == Epilogue::Kind::kF32 ? sizeof(float) : sizeof(Bf16)));
  e.y = y;
  skip(part.x, x_pitch);
  skip(part.norm.squares, matrix.columns / kColumnsPerSquare);
  skip(e.next_norm.scaled, matrix.rows);
  skip(e.next_norm.squares, matrix.rows / kColumnsPerSquare);
  skip(e.positions, 1);
  skip(e.places, 1);
  skip(e.addend, matrix.rows);
  return part;
}

cudaError_t LaunchGemm(const Queue& queue, const Gemm& gemm, const GemmPlan& plan) {
  if (plan.kind == GemmKind::kVector) return LaunchGemv(queue, gemm, plan);
  return LauncherFor(gemm.matrix.format)(queue, gemm, plan);
}

}  // namespace nibble::cuda
