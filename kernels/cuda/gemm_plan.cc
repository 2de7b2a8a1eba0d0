#include "kernels/cuda/gemm_plan.h"

#include <algorithm>
#include <optional>

#include "base/check.h"

namespace nibble::cuda {
namespace {

constexpr int kMaxSplits = 8;
constexpr int kStaticSharedBytes = 2048;

int OctetsFor(int tokens, const GpuLimits& limits) {
  // The sums of 16 octets take 130 KB on their way out.
  const int most = limits.block_shared_bytes >= 140 << 10 ? 16 : 8;
  int octets = 1;
  while (octets < most && 8 * octets < tokens) octets *= 2;
  return octets;
}

// Fills in the blocks and the memory that the rest implies, if the device can hold them.
std::optional<GemmPlan> Complete(GemmPlan plan, const TiledMatrix& matrix, bool merges,
                                 int shared_budget) {
  plan.row_blocks = CeilDiv(matrix.row_units(), plan.row_warps);
  plan.grid = plan.blocks();
  if (merges && (int64_t{plan.block_sums()} * sizeof(float) * plan.blocks() > kScratchBytes ||
                 plan.blocks() / plan.splits > kArrivalCounters)) {
    return std::nullopt;
  }
  const int warp_row_bytes = plan.token_lines * 128 + plan.row_warps * matrix.format.unit_bytes();
  plan.stage_bytes = RoundUp(plan.column_warps * warp_row_bytes, 128);
  const int table_bytes = matrix.format.rule == Rule::kTable ? kTableBytes : 0;
  const int ring_bytes = table_bytes + StagesFor(matrix.format) * plan.stage_bytes;
  const int epilogue_bytes =
      plan.column_warps * 8 * plan.octets * plan.sums_pitch() * sizeof(float);
  plan.shared_bytes = std::max(ring_bytes, epilogue_bytes);
  if (plan.shared_bytes > shared_budget) return std::nullopt;
  return plan;
}

// A block that needs all of a multiprocessor's registers may as well have its memory.
bool TakesHalf(TileFormat format, int octets, const GpuLimits& limits) {
  return limits.takes_halves() && BlocksThatFit(format, octets) == 2;
}

int SharedBudget(TileFormat format, int octets, const GpuLimits& limits) {
  return TakesHalf(format, octets, limits) ? limits.half_shared_bytes()
                                           : limits.block_shared_bytes - kStaticSharedBytes;
}

// Calls visit(row_warps, column_warps) for each arrangement of a block's warps.
template <class Visit>
void ForEachArrangement(const TiledMatrix& matrix, int octets, Visit visit) {
  for (int rows = 1; rows <= std::min(MaxWarps(matrix.format, octets), matrix.row_units());
       ++rows) {
    const int most_columns =
        std::min(MaxWarps(matrix.format, octets) / rows, matrix.column_tiles());
    for (int columns = 1; columns <= most_columns; columns *= 2) visit(rows, columns);
  }
}

std::optional<GemmPlan> ExpertPlan(const TiledMatrix& matrix, const ExpertWork& work, int octets,
                                   int row_warps, int column_warps, const GpuLimits& limits) {
  const int assignments = work.tokens * work.top_k;
  const bool reduced = work.routed == Routed::kReduced;
  GemmPlan plan{octets, row_warps, column_warps, reduced ? work.top_k : 1};
  plan.token_blocks = reduced ? work.tokens : assignments;
  plan.token_lines = 1;
  if (work.routed == Routed::kGrouped) {
    // Only the device knows the offsets. Each expert leaves at most one block partly empty.
    plan.token_lines = 8 * octets;
    plan.token_blocks = std::min(assignments, assignments / plan.token_lines + work.experts);
  }
  return Complete(plan, matrix, reduced, SharedBudget(matrix.format, octets, limits));
}

// Enough to give each multiprocessor 24 warps. It depends on nothing that differs between the
// selected and the grouped kernels, since it fixes the order of the sums.
int ExpertColumnWarps(const TiledMatrix& matrix, ExpertWork work, const GpuLimits& limits) {
  const int units = matrix.row_units() * std::min(work.tokens * work.top_k, work.experts);
  work.routed = Routed::kGrouped;
  int warps = 1;
  while (warps < 8 && 6 * warps <= matrix.column_tiles() &&
         units * warps < 24 * limits.multiprocessors &&
         ExpertPlan(matrix, work, 1, 1, 2 * warps, limits)) {
    warps *= 2;
  }
  return warps;
}

// Clocks on the busiest multiprocessor. The constants are fitted to an H100.
double EstimatedClocks(const GemmPlan& plan, const TiledMatrix& matrix, const GpuLimits& limits) {
  const int warps = plan.row_warps * plan.column_warps;
  const double unit_clocks = std::max(190.0 + 24 * plan.octets, 52.0 * plan.octets);
  const double arithmetic = CeilDiv(warps, 4) * unit_clocks + 150;
  const double traffic = plan.stage_bytes / 30.0;
  const double latency = 1400.0 / (StagesFor(matrix.format) - 1);
  const int steps = CeilDiv(CeilDiv(matrix.column_tiles(), plan.splits), plan.column_warps);
  const double block = steps * (std::max({arithmetic, traffic, latency}) + traffic / 8) + 1500;
  const double merge = plan.splits > 1 ? 2000 + plan.block_sums() * plan.splits / 8.0 : 0;
  return CeilDiv(plan.blocks(), limits.multiprocessors) * (block + merge);
}

}  // namespace

std::vector<GemmPlan> GemmCandidates(const TiledMatrix& matrix, int tokens,
                                     const GpuLimits& limits) {
  std::vector<GemmPlan> plans;
  const int octets = OctetsFor(tokens, limits);
  const int budget = SharedBudget(matrix.format, octets, limits);
  ForEachArrangement(matrix, octets, [&](int row_warps, int column_warps) {
    const int most_splits = std::min(kMaxSplits, matrix.column_tiles() / column_warps);
    for (int splits = 1; splits <= most_splits; splits *= 2) {
      GemmPlan wanted{octets, row_warps, column_warps, splits};
      wanted.token_blocks = CeilDiv(tokens, 8 * octets);
      wanted.token_lines = octets == 1 ? tokens : 8 * octets;
      std::optional<GemmPlan> plan = Complete(wanted, matrix, splits > 1, budget);
      if (!plan) continue;
      if (TakesHalf(matrix.format, octets, limits)) {
        plan->shared_bytes = budget;
        plan->grid = std::max(plan->grid, limits.multiprocessors);
      }
      plans.push_back(*plan);
    }
  });
  return plans;
}

GemmPlan PlanGemm(const TiledMatrix& matrix, int tokens, const GpuLimits& limits) {
  const std::vector<GemmPlan> plans = GemmCandidates(matrix, tokens, limits);
  NIBBLE_CHECK(!plans.empty());  // One warp alone always fits.
  return std::ranges::min(
      plans, {}, [&](const GemmPlan& plan) { return EstimatedClocks(plan, matrix, limits); });
}

std::vector<GemmPlan> ExpertCandidates(const TiledMatrix& matrix, const ExpertWork& work,
                                       const GpuLimits& limits) {
  std::vector<GemmPlan> plans;
  const bool grouped = work.routed == Routed::kGrouped && !work.few_tokens;
  for (int octets = 1; octets <= (grouped ? OctetsFor(work.tokens, limits) : 1); octets *= 2) {
    ForEachArrangement(matrix, octets, [&](int row_warps, int column_warps) {
      const auto plan = ExpertPlan(matrix, work, octets, row_warps, column_warps, limits);
      if (plan) plans.push_back(*plan);
    });
  }
  return plans;
}

std::optional<GemmPlan> PlanExperts(const TiledMatrix& matrix, const ExpertWork& work,
                                    const GpuLimits& limits) {
  int octets = 1, column_warps = ExpertColumnWarps(matrix, work, limits);
  if (work.routed == Routed::kGrouped && !work.few_tokens) {
    // Most experts should fit one block of tokens, or waste little of their last.
    const int mean_load = CeilDiv(work.tokens * work.top_k, work.experts);
    octets = OctetsFor(std::min(mean_load * 3 / 2, mean_load < 512 ? 64 : 128), limits);
    if (octets > 1) column_warps = 1;
  }
  for (int row_warps = std::min(8 / column_warps, matrix.row_units()); row_warps > 0; --row_warps) {
    const auto plan = ExpertPlan(matrix, work, octets, row_warps, column_warps, limits);
    if (plan) return plan;
  }
  return std::nullopt;
}

}  // namespace nibble::cuda
