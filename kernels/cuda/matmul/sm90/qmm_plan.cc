#include "kernels/cuda/matmul/sm90/qmm_plan.h"

#include <algorithm>
#include <optional>

#include "kernels/cuda/matmul/sm90/qmm_layout.h"

namespace nibble::cuda {
namespace {

constexpr int kMinStages = 3, kMaxStages = 16;
constexpr int kBandTokens = 2048;
constexpr int kMaxNarrowLoad = 40;  // Tokens of the mean expert.

int MostOctets(GemmKind kind, int segments = 1) {
  return kind == GemmKind::kNarrow ? kNarrowOctets : segments > 1 ? kSegmentedOctets : kWideOctets;
}

int OctetsFor(GemmKind kind, int tokens) {
  return RoundUp(CeilDiv(tokens, 8), OctetStep(MostOctets(kind)));
}

// Fills in the memory and the grid, if the device can hold them.
std::optional<GemmPlan> Complete(GemmKind kind, int octets, int splits, int segments,
                                 int token_blocks, const TiledMatrix& matrix,
                                 const GpuLimits& limits) {
  const bool narrow = kind == GemmKind::kNarrow;
  if (narrow && !IsCommon(matrix.format)) return std::nullopt;
  GemmPlan plan{octets, kQmmUnits, 1, splits, segments, kind};
  plan.row_blocks = CeilDiv(matrix.row_units(), kQmmUnits);
  plan.token_blocks = token_blocks;
  plan.token_lines = 8 * octets;
  plan.band = CeilDiv(token_blocks, CeilDiv(token_blocks * plan.token_lines, kBandTokens));
  plan.shared_bytes = narrow ? limits.half_shared_bytes() : limits.block_shared_bytes;
  plan.stage_bytes = StageLinesAt(WidestOf(matrix.format)) + plan.token_lines * 128;
  plan.stages = std::min(kMaxStages,
                         (plan.shared_bytes - QmmRingAt(matrix.format, narrow)) / plan.stage_bytes);
  // Splits wait for each other, so they must all be running.
  const int room = (narrow ? 2 : 1) * limits.sm_count;
  const int64_t scratch = int64_t{plan.blocks()} / splits * segments * plan.block_sums() * 4;
  if (plan.stages < kMinStages ||
      (splits > 1 && (plan.blocks() > room || scratch > kScratchBytes))) {
    return std::nullopt;
  }
  plan.grid = std::clamp(plan.blocks(), limits.sm_count, room);
  return plan;
}

std::optional<GemmPlan> Grouped(GemmKind kind, int octets, int segments, const TiledMatrix& matrix,
                                const ExpertWork& work, const GpuLimits& limits) {
  // Only the device knows the offsets. Each expert leaves at most one block partly empty.
  const int assignments = work.tokens * work.top_k;
  const int token_blocks = std::min(assignments, assignments / (8 * octets) + work.experts);
  const std::optional<GemmPlan> plan =
      Complete(kind, octets, 1, segments, token_blocks, matrix, limits);
  // Four warps load in turn. With fewer stages, one could mistake a barrier's phase for a later
  // one.
  return plan && plan->stages >= 4 ? plan : std::nullopt;
}

}  // namespace

std::vector<GemmPlan> QmmCandidates(const TiledMatrix& matrix, int tokens, int segments,
                                    const GpuLimits& limits) {
  std::vector<GemmPlan> plans;
  if (!limits.wgmma) return plans;
  const int most_splits = std::min(segments > 0 ? segments : kMaxSegments, matrix.column_tiles());
  for (const GemmKind kind : {GemmKind::kNarrow, GemmKind::kWide}) {
    for (int splits = 1; splits <= most_splits; ++splits) {
      if (segments % splits != 0) continue;
      const int parts = std::max(segments, splits);
      const int most = std::min(MostOctets(kind, parts), OctetsFor(kind, tokens));
      for (int octets = most; octets >= std::min(most, 4); --octets) {
        const int token_blocks = CeilDiv(tokens, 8 * octets);
        if (OctetsFor(kind, CeilDiv(tokens, token_blocks)) != octets) continue;
        const auto plan = Complete(kind, octets, splits, parts, token_blocks, matrix, limits);
        if (plan) plans.push_back(*plan);
      }
    }
  }
  return plans;
}

double EstimatedQmmClocks(const GemmPlan& plan, const TiledMatrix& matrix,
                          const GpuLimits& limits) {
  const bool narrow = plan.kind == GemmKind::kNarrow;
  const int pieces = CeilDiv(plan.blocks(), limits.sm_count);
  const double lines = plan.token_lines;
  const double step =
      std::max(3.5 * lines + 190, 4.0 * kQmmUnits * matrix.format.unit_bytes() /
                                      (narrow && pieces > 1 ? 60 : 56) / plan.token_blocks);
  const double finish =
      plan.splits > 1 ? 3000 + 10 * lines * plan.segments / plan.splits : 12 * lines;
  const double steps = CeilDiv(matrix.column_tiles(), plan.splits);
  return pieces * (steps * step + finish) + (narrow ? 0 : 3000);
}

std::vector<GemmPlan> GroupedQmmCandidates(const TiledMatrix& matrix, const ExpertWork& work,
                                           const GpuLimits& limits) {
  std::vector<GemmPlan> plans;
  if (!limits.wgmma) return plans;
  for (const int octets : {2, 4, 8, 12, 20, 32}) {
    const GemmKind kind = octets <= kNarrowOctets ? GemmKind::kNarrow : GemmKind::kWide;
    if (const auto plan = Grouped(kind, octets, 1, matrix, work, limits)) plans.push_back(*plan);
  }
  return plans;
}

GemmPlan PlanGroupedQmm(const TiledMatrix& matrix, const ExpertWork& work, int segments,
                        const GpuLimits& limits) {
  // Real routes are uneven, and a shorter run costs only what it needs.
  const int mean_load = CeilDiv(work.tokens * work.top_k, work.experts);
  const auto octets = [&](GemmKind kind) {
    return std::min(OctetsFor(kind, std::min(work.tokens, 4 * mean_load)),
                    MostOctets(kind, segments));
  };
  if (mean_load <= kMaxNarrowLoad) {
    const auto plan =
        Grouped(GemmKind::kNarrow, octets(GemmKind::kNarrow), segments, matrix, work, limits);
    if (plan) return *plan;
  }
  return Grouped(GemmKind::kWide, octets(GemmKind::kWide), segments, matrix, work, limits).value();
}

}  // namespace nibble::cuda
