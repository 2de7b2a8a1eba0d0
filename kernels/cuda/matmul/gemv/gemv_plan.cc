#include "kernels/cuda/matmul/gemv/gemv_plan.h"

#include <algorithm>
#include <tuple>

namespace nibble::cuda {
namespace {

// Enough for five stages of 4-bit tiles in each of 12 warps, or three in each of 16.
constexpr int kMaxRingBytes = 68 << 10;

}  // namespace

std::vector<GemmPlan> GemvCandidates(const TiledMatrix& matrix, const ExpertWork& work,
                                     int segments, const GpuLimits& limits) {
  std::vector<GemmPlan> plans;
  const int slots_across = work.tokens * (work.routed == Routed::kSelected ? work.top_k : 1);
  const int slots_within = work.routed == Routed::kReduced ? work.top_k : 1;
  if (!IsCommon(matrix.format) || !limits.takes_halves() || slots_across > limits.sm_count)
    return plans;
  const int all_row_tiles = CeilDiv(matrix.rows, kTileRows);
  int row_tiles = CeilDiv(all_row_tiles, limits.sm_count / slots_across);
  if (row_tiles > 8) row_tiles = RoundUp(row_tiles, 2);
  for (int parts = 1; parts <= std::min(kMaxGemvWarps / slots_within, matrix.column_tiles());
       parts *= 2) {
    if (segments > 0 && parts != segments) continue;
    const int column_warps = parts * slots_within;
    for (int row_warps = 1; row_warps <= std::min(row_tiles, kMaxGemvWarps / column_warps);
         ++row_warps) {
      GemmPlan plan{1, row_warps, column_warps, 1, parts, GemmKind::kVector};
      plan.row_tiles = row_tiles;
      plan.row_blocks = CeilDiv(all_row_tiles, row_tiles);
      plan.token_blocks = slots_across;
      plan.token_lines = 1;
      plan.grid = limits.sm_count;
      plan.shared_bytes = limits.half_shared_bytes();
      if (row_tiles > kGemvFinishedTiles * (row_warps * column_warps + 1)) continue;
      const int table_bytes = matrix.format.rule == Rule::kTable ? kTableBytes : 0;
      for (const int stages : kGemvStages) {
        plan.stages = stages;
        const GemvBytes bytes(plan, matrix);
        if (bytes.rings > kMaxRingBytes ||
            table_bytes + bytes.x + bytes.rings + bytes.sums > plan.shared_bytes)
          continue;
        plans.push_back(plan);
        break;
      }
    }
  }
  return plans;
}

std::optional<GemmPlan> PlanGemv(const TiledMatrix& matrix, const ExpertWork& work, int segments,
                                 const GpuLimits& limits) {
  std::vector<GemmPlan> plans = GemvCandidates(matrix, work, segments, limits);

  if (plans.empty()) return std::nullopt;
  // The longest warp's tiles, then the order that suits the memory, and then the fewest sums to add
  // up.
  return std::ranges::min(plans, {}, [&](const GemmPlan& plan) {
    return std::tuple(
        CeilDiv(plan.row_tiles, plan.row_warps) * CeilDiv(matrix.column_tiles(), plan.segments),
        !ReadsInOrder(plan, matrix), plan.segments);
  });
}

}  // namespace nibble::cuda
