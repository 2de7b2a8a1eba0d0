#include "kernels/cuda/matmul/sm80/plan.h"

#include <algorithm>

namespace nibble::cuda {
namespace {

constexpr int kMaxSplits = 8;
constexpr int kStaticSharedBytes = 2048;

int TokenTilesFor(int tokens, const GpuLimits& limits) {
  const int most = HasRoomFor16TokenTiles(limits) ? 16 : 8;
  int token_tiles = 1;
  while (token_tiles < most && 8 * token_tiles < tokens) token_tiles *= 2;
  return token_tiles;
}

int Steps(const MmaPlan& plan, const TiledMatrix& matrix) {
  return CeilDiv(matrix.column_tiles(), plan.segments);
}

// Fills in the grid and the shared memory that the rest of the plan implies. There is no plan if
// the GPU cannot hold it.
std::optional<MmaPlan> Complete(MmaPlan plan, const TiledMatrix& matrix, int steps, bool merges,
                                int shared_budget) {
  plan.row_blocks = CeilDiv(matrix.row_supertiles(), plan.row_warps);
  plan.grid = plan.blocks();
  if (merges && int64_t{plan.block_sums()} * sizeof(float) * plan.blocks() > kMailboxBytes) {
    return std::nullopt;
  }
  plan.supertile_bytes = matrix.format.supertile_bytes();
  const int warp_row_bytes = plan.token_lines * 128 + plan.row_warps * plan.supertile_bytes;
  plan.stage_bytes = RoundUp(plan.column_warps * warp_row_bytes, 128);
  const int ring_bytes =
      matrix.table_bytes() + std::min(StagesFor(matrix.format), steps) * plan.stage_bytes;
  const int epilogue_bytes =
      plan.column_warps * 8 * plan.token_tiles * plan.sums_pitch() * sizeof(float);
  plan.shared_bytes = std::max(ring_bytes, epilogue_bytes);
  if (plan.shared_bytes > shared_budget) return std::nullopt;
  return plan;
}

// Whether a block keeps to half an SM. One that needs all the SM's registers may as well have all
// its shared memory.
bool TakesHalf(TileFormat format, int token_tiles, const GpuLimits& limits) {
  return limits.takes_halves() && BlocksThatFit(format, token_tiles) > 1;
}

// SmSharing explains why a launch asks for more than it needs.
MmaPlan InHalves(MmaPlan plan, const GpuLimits& limits) {
  plan.shared_bytes = limits.half_shared_bytes();
  plan.grid = std::max(plan.grid, limits.sm_count);
  return plan;
}

int SharedBudget(TileFormat format, int token_tiles, const GpuLimits& limits) {
  return TakesHalf(format, token_tiles, limits) ? limits.half_shared_bytes()
                                                : limits.block_shared_bytes - kStaticSharedBytes;
}

// Calls visit(row_warps, column_warps) for each arrangement of a block's warps.
template <class Visit>
void ForEachArrangement(const TiledMatrix& matrix, Visit visit) {
  for (int rows = 1; rows <= std::min(kMaxMmaWarps, matrix.row_supertiles()); ++rows) {
    const int most_columns = std::min(kMaxMmaWarps / rows, matrix.column_tiles());
    for (int columns = 1; columns <= most_columns; columns *= 2) visit(rows, columns);
  }
}

std::optional<MmaPlan> ExpertPlan(const TiledMatrix& matrix, const ExpertWork& work,
                                  int token_tiles, int row_warps, int column_warps,
                                  const GpuLimits& limits) {
  const int assignments = work.tokens * work.top_k;
  const bool reduced = work.routed == Routed::kReduced;
  MmaPlan plan{token_tiles, row_warps, column_warps, reduced ? work.top_k : 1, column_warps};
  plan.token_blocks = reduced ? work.tokens : assignments;
  plan.token_lines = 1;
  if (work.routed == Routed::kGrouped) {
    // Only the device knows the offsets, so this is a bound: each expert leaves at most one work
    // tile partly empty.
    plan.token_lines = 8 * token_tiles;
    plan.token_blocks = std::min(assignments, assignments / plan.token_lines + work.experts);
  }
  return Complete(plan, matrix, CeilDiv(matrix.column_tiles(), column_warps), reduced,
                  SharedBudget(matrix.kernel_format(), token_tiles, limits));
}

}  // namespace

int ExpertSegments(const TiledMatrix& matrix, ExpertWork work, const GpuLimits& limits) {
  if (limits.deterministic) return FixedExpertSegments(matrix, limits);
  const int supertiles = matrix.row_supertiles() * std::min(work.tokens * work.top_k, work.experts);
  // More segments pay while all their warps fit one wave or, if each warp still has many steps, for
  // a few waves more.
  const auto pays = [&](int warps) {
    const int steps = matrix.column_tiles() / warps;
    const int wave = 2 * kMaxMmaWarps * limits.sm_count;
    return (steps >= 3 && supertiles * warps <= wave) ||
           (steps >= 8 && supertiles * warps < 6 * wave);
  };
  work.routed = Routed::kGrouped;
  int warps = 1;
  while (warps < 4 && pays(2 * warps) && ExpertPlan(matrix, work, 1, 1, 2 * warps, limits)) {
    warps *= 2;
  }
  return warps;
}

// The constants are fitted to `cuda_bench --sweep` on an H100, where two blocks hide each other's
// waits.
double EstimatedClocks(const MmaPlan& plan, const TiledMatrix& matrix, const GpuLimits& limits) {
  const int blocks = CeilDiv(plan.blocks(), limits.sm_count);
  const int together =
      std::min(blocks, TakesHalf(matrix.kernel_format(), plan.token_tiles, limits) ? 2 : 1);
  const double supertile_clocks = std::max(80 + 13 * plan.token_tiles, 52 * plan.token_tiles - 100);
  const double step =
      together * (plan.threads() / 128.0 * supertile_clocks + plan.stage_bytes / 400.0) + 1000;
  const double merged = plan.block_sums() * plan.splits;
  const double merge = plan.splits > 1 ? 2300 + std::min(merged, 12000 + merged / 8) : 0;
  return (Steps(plan, matrix) * step + 7500) * blocks / together + merge;
}

std::vector<MmaPlan> MmaCandidates(const TiledMatrix& matrix, int tokens, int token_tiles,
                                   int segments, const GpuLimits& limits) {
  std::vector<MmaPlan> plans;
  const int budget = SharedBudget(matrix.kernel_format(), token_tiles, limits);
  ForEachArrangement(matrix, [&](int row_warps, int column_warps) {
    const int most_splits = std::min(kMaxSplits, matrix.column_tiles() / column_warps);
    for (int splits = 1; splits <= most_splits; splits *= 2) {
      MmaPlan wanted{token_tiles, row_warps, column_warps, splits, column_warps * splits};
      if (segments > 0 && (wanted.segments != segments || std::min(column_warps, splits) > 1)) {
        continue;
      }
      wanted.token_blocks = CeilDiv(tokens, 8 * token_tiles);
      wanted.token_lines = token_tiles == 1 ? std::min(tokens, 8) : 8 * token_tiles;
      std::optional<MmaPlan> plan =
          Complete(wanted, matrix, Steps(wanted, matrix), splits > 1, budget);
      if (!plan) continue;
      plans.push_back(
          TakesHalf(matrix.kernel_format(), token_tiles, limits) ? InHalves(*plan, limits) : *plan);
    }
  });
  return plans;
}

std::vector<MmaPlan> WidestMmaCandidates(const TiledMatrix& matrix, int tokens, int segments,
                                         const GpuLimits& limits) {
  std::vector<MmaPlan> plans;
  for (int token_tiles = TokenTilesFor(tokens, limits); token_tiles > 0 && plans.empty();
       token_tiles /= 2) {
    plans = MmaCandidates(matrix, tokens, token_tiles, segments, limits);
  }
  return plans;
}

int FixedExpertSegments(const TiledMatrix& matrix, const GpuLimits& limits) {
  if (!limits.deterministic) return 0;
  int segments = 1;
  while (segments < 4 && matrix.column_tiles() >= (segments == 1 ? 12 : 64) &&
         ExpertPlan(matrix, {Routed::kGrouped, 1, 1, 1}, 1, 1, 2 * segments, limits)) {
    segments *= 2;
  }
  return segments;
}

std::vector<MmaPlan> MmaExpertCandidates(const TiledMatrix& matrix, const ExpertWork& work,
                                         const GpuLimits& limits) {
  std::vector<MmaPlan> plans;
  const bool grouped = work.routed == Routed::kGrouped && !work.few_tokens;
  for (int token_tiles = 1; token_tiles <= (grouped ? TokenTilesFor(work.tokens, limits) : 1);
       token_tiles *= 2) {
    ForEachArrangement(matrix, [&](int row_warps, int column_warps) {
      const auto plan = ExpertPlan(matrix, work, token_tiles, row_warps, column_warps, limits);
      if (plan) plans.push_back(*plan);
    });
  }
  return plans;
}

std::optional<MmaPlan> PlanMmaExperts(const TiledMatrix& matrix, const ExpertWork& work,
                                      const GpuLimits& limits) {
  int token_tiles = 1, column_warps = ExpertSegments(matrix, work, limits);
  if (work.routed == Routed::kGrouped && !work.few_tokens) {
    // Most experts should fit one work tile, or waste little of their last.
    const int mean_load = CeilDiv(work.tokens * work.top_k, work.experts);
    token_tiles = TokenTilesFor(std::min(mean_load * 3 / 2, mean_load < 512 ? 64 : 128), limits);
    if (token_tiles > 1 && !limits.deterministic) column_warps = 1;
    while (token_tiles > 1 && !ExpertPlan(matrix, work, token_tiles, 1, column_warps, limits))
      token_tiles /= 2;
  }
  const auto largest = [&](int warps) -> std::optional<MmaPlan> {
    for (int rows = std::min(warps / column_warps, matrix.row_supertiles()); rows > 0; --rows) {
      const auto plan = ExpertPlan(matrix, work, token_tiles, rows, column_warps, limits);
      if (plan) return plan;
    }
    return std::nullopt;
  };
  const std::optional<MmaPlan> plan = largest(kMaxMmaWarps);
  if (plan && plan->blocks() <= 2 * limits.sm_count &&
      TakesHalf(matrix.kernel_format(), token_tiles, limits)) {
    return InHalves(*plan, limits);
  }
  // Over several waves small blocks end more evenly, unless each has to build a table.
  return (column_warps > 1 || token_tiles == 1) && !matrix.uses_table ? largest(kMaxMmaWarps / 2)
                                                                      : plan;
}

}  // namespace nibble::cuda
