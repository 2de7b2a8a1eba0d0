#include "kernels/cuda/matmul/gemv/plan.h"

#include <algorithm>
#include <tuple>

namespace nibble::cuda {
namespace {

// This is enough for five stages of 4-bit tiles in each of 12 workers, or three in each of 16.
constexpr int kMaxRingBytes = 68 << 10;

// Whether each step of a block takes the next bytes of the matrix, which DRAM prefers.
bool ReadsInOrder(const GemvPlan& plan, const TiledMatrix& matrix) {
  return plan.row_warps == 2 && plan.row_tiles % 2 == 0 && plan.column_warps == plan.segments &&
         (matrix.column_tiles() & (plan.segments - 1)) == 0;
}

}  // namespace

std::vector<GemvPlan> GemvCandidates(const TiledMatrix& matrix, const ExpertWork& work,
                                     int segments, const GpuLimits& limits) {
  std::vector<GemvPlan> plans;
  const int outputs = work.tokens * (work.routed == Routed::kSelected ? work.top_k : 1);
  const int picks = work.routed == Routed::kReduced ? work.top_k : 1;
  if (!limits.takes_halves() || outputs > limits.sm_count) return plans;
  const int all_row_tiles = CeilDiv(matrix.rows, kTileRows);
  int row_tiles = CeilDiv(all_row_tiles, limits.sm_count / outputs);
  if (row_tiles > 8 || matrix.crossed) row_tiles = RoundUp(row_tiles, 2);
  for (int parts = 1; parts <= std::min(kMaxGemvWorkers / picks, matrix.column_tiles());
       parts *= 2) {
    if (segments > 0 && parts != segments) continue;
    const int column_warps = parts * picks;
    for (int row_warps = 1; row_warps <= std::min(row_tiles, kMaxGemvWorkers / column_warps);
         ++row_warps) {
      GemvPlan plan{.row_warps = row_warps,
                    .column_warps = column_warps,
                    .segments = parts,
                    .row_tiles = row_tiles,
                    .row_blocks = CeilDiv(all_row_tiles, row_tiles),
                    .outputs = outputs,
                    .grid = limits.sm_count,
                    .shared_bytes = limits.half_shared_bytes()};
      if (row_tiles > kGemvFinishedTiles * (row_warps * column_warps + 1)) continue;
      const int table_bytes = matrix.table_bytes();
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

std::optional<GemvPlan> PlanGemv(const TiledMatrix& matrix, const ExpertWork& work, int segments,
                                 const GpuLimits& limits) {
  std::vector<GemvPlan> plans = GemvCandidates(matrix, work, segments, limits);
  if (plans.empty()) return std::nullopt;
  // The best plan gives its busiest worker the fewest tiles. Among equals it reads in order, and
  // then it has the fewest sums to add up.
  return std::ranges::min(plans, {}, [&](const GemvPlan& plan) {
    return std::tuple(
        CeilDiv(plan.row_tiles, plan.row_warps) * CeilDiv(matrix.column_tiles(), plan.segments),
        !ReadsInOrder(plan, matrix), plan.segments);
  });
}

}  // namespace nibble::cuda
