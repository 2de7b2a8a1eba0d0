#include "kernels/cuda/gemm_plan.h"

#include <algorithm>
#include <optional>

#include "base/check.h"

namespace nibble::cuda {
namespace {

constexpr int kMaxSplits = 8;

int OctetsFor(int tokens, const GpuLimits& limits) {
  // The sums of 16 octets take 130 KB on their way out.
  const int most = limits.block_shared_bytes >= 140 << 10 ? 16 : 8;
  int octets = 1;
  while (octets < most && 8 * octets < tokens) octets *= 2;
  return octets;
}

// Fills in what follows from the first four fields, if the device can hold it.
std::optional<GemmPlan> Complete(GemmPlan plan, const TiledMatrix& matrix, int tokens,
                                 const GpuLimits& limits) {
  plan.row_blocks = CeilDiv(matrix.row_units(), plan.row_warps);
  plan.token_blocks = CeilDiv(tokens, 8 * plan.octets);
  if (plan.splits > 1) {
    const int64_t sums_bytes = int64_t{plan.block_sums()} * sizeof(float) * plan.blocks();
    if (sums_bytes > kScratchBytes || plan.blocks() > kArrivalCounters) return std::nullopt;
  }
  plan.token_lines = plan.octets == 1 ? tokens : 8 * plan.octets;
  const int warp_row_bytes = plan.token_lines * 128 + plan.row_warps * matrix.format.unit_bytes();
  plan.stage_bytes = RoundUp(plan.column_warps * warp_row_bytes, 128);

  // A block that needs all of a multiprocessor's registers may as well have its memory.
  const bool shares = limits.takes_halves() && BlocksThatFit(matrix.format, plan.octets) == 2;
  const int budget = shares ? limits.half_shared_bytes() : limits.block_shared_bytes - 1024;
  const int table_bytes = matrix.format.rule == Rule::kTable ? kTableBytes : 0;
  const int ring_bytes = table_bytes + StagesFor(matrix.format) * plan.stage_bytes;
  const int epilogue_bytes =
      plan.column_warps * 8 * plan.octets * plan.sums_pitch() * sizeof(float);
  plan.shared_bytes = std::max(ring_bytes, epilogue_bytes);
  if (plan.shared_bytes > budget) return std::nullopt;
  if (shares) plan.shared_bytes = budget;
  plan.grid = shares ? std::max(plan.blocks(), limits.multiprocessors) : plan.blocks();
  return plan;
}

// Clocks on the busiest multiprocessor. The constants are fitted to an H100.
double EstimatedClocks(const GemmPlan& plan, const TiledMatrix& matrix, const GpuLimits& limits) {
  const int warps = plan.row_warps * plan.column_warps;
  const double unit_clocks = std::max(190.0 + 24 * plan.octets, 52.0 * plan.octets);
  const double arithmetic = CeilDiv(warps, 4) * unit_clocks + 150;
  const double traffic = plan.stage_bytes / 30.0;
  const double latency = 1400.0 / (StagesFor(matrix.format) - 1);
  const int steps = CeilDiv(CeilDiv(matrix.column_tiles(), plan.splits), plan.column_warps);
  const double block = steps * std::max({arithmetic, traffic, latency}) + 1500;
  const double merge = plan.splits > 1 ? 2000 + plan.block_sums() * plan.splits / 8.0 : 0;
  return CeilDiv(plan.blocks(), limits.multiprocessors) * (block + merge);
}

}  // namespace

std::vector<GemmPlan> GemmCandidates(const TiledMatrix& matrix, int tokens,
                                     const GpuLimits& limits) {
  std::vector<GemmPlan> plans;
  const int octets = OctetsFor(tokens, limits), max_warps = MaxWarps(octets);
  for (int row_warps = 1; row_warps <= std::min(max_warps, matrix.row_units()); ++row_warps) {
    for (int column_warps = 1; row_warps * column_warps <= max_warps; column_warps *= 2) {
      for (int splits = 1; splits <= kMaxSplits; splits *= 2) {
        if (column_warps * splits > matrix.column_tiles()) break;
        const auto plan =
            Complete({octets, row_warps, column_warps, splits}, matrix, tokens, limits);
        if (plan) plans.push_back(*plan);
      }
    }
  }
  return plans;
}

GemmPlan PlanGemm(const TiledMatrix& matrix, int tokens, const GpuLimits& limits) {
  const std::vector<GemmPlan> plans = GemmCandidates(matrix, tokens, limits);
  NIBBLE_CHECK(!plans.empty());  // One warp alone always fits.
  return std::ranges::min(
      plans, {}, [&](const GemmPlan& plan) { return EstimatedClocks(plan, matrix, limits); });
}

}  // namespace nibble::cuda
