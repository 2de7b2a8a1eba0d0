#include "kernels/cuda/matmul/gemm_plan.h"

#include <algorithm>
#include <iterator>
#include <optional>

#include "absl/strings/str_format.h"
#include "base/check.h"
#include "kernels/cuda/matmul/gemv/gemv_plan.h"
#include "kernels/cuda/matmul/sm90/qmm_plan.h"

namespace nibble::cuda {
namespace {

constexpr int kMaxSplits = 8;
constexpr int kQmmFromTokens = 9, kQmmFromTokensPerExpert = 6;
constexpr size_t kMaxRereadBytes = 16 << 20;
// A matrix this short is a router's.
constexpr int kShortRows = 256, kShortTokens = 256;
// One this small is a shared expert's.
constexpr int kTinyBytes = 2 << 20, kTinyTokens = 32;
constexpr int kStaticSharedBytes = 2048;

// The sums of 16 octets take 130 KB on their way out.
bool HasRoomFor16Octets(const GpuLimits& limits) { return limits.block_shared_bytes >= 140 << 10; }

int OctetsFor(int tokens, const GpuLimits& limits) {
  const int most = HasRoomFor16Octets(limits) ? 16 : 8;
  int octets = 1;
  while (octets < most && 8 * octets < tokens) octets *= 2;
  return octets;
}

int Steps(const GemmPlan& plan, const TiledMatrix& matrix) {
  return CeilDiv(matrix.column_tiles(), plan.segments);
}

// Fills in the blocks and the memory that the rest implies, if the device can hold them.
std::optional<GemmPlan> Complete(GemmPlan plan, const TiledMatrix& matrix, int steps, bool merges,
                                 int shared_budget) {
  plan.row_blocks = CeilDiv(matrix.row_units(), plan.row_warps);
  plan.grid = plan.blocks();
  if (merges && int64_t{plan.block_sums()} * sizeof(float) * plan.blocks() > kMailboxBytes) {
    return std::nullopt;
  }
  const int warp_row_bytes = plan.token_lines * 128 + plan.row_warps * matrix.format.unit_bytes();
  plan.stage_bytes = RoundUp(plan.column_warps * warp_row_bytes, 128);
  const int table_bytes = matrix.format.rule == Rule::kTable ? kTableBytes : 0;
  const int ring_bytes = table_bytes + std::min(StagesFor(matrix.format), steps) * plan.stage_bytes;
  const int epilogue_bytes =
      plan.column_warps * 8 * plan.octets * plan.sums_pitch() * sizeof(float);
  plan.shared_bytes = std::max(ring_bytes, epilogue_bytes);
  if (plan.shared_bytes > shared_budget) return std::nullopt;
  return plan;
}

// A block that needs all of a multiprocessor's registers may as well have its memory.
bool TakesHalf(TileFormat format, int octets, const GpuLimits& limits) {
  return limits.takes_halves() && BlocksThatFit(format, octets) > 1;
}

// See GpuLimits::half_shared_bytes.
GemmPlan InHalves(GemmPlan plan, const GpuLimits& limits) {
  plan.shared_bytes = limits.half_shared_bytes();
  plan.grid = std::max(plan.grid, limits.sm_count);
  return plan;
}

int SharedBudget(TileFormat format, int octets, const GpuLimits& limits) {
  return TakesHalf(format, octets, limits) ? limits.half_shared_bytes()
                                           : limits.block_shared_bytes - kStaticSharedBytes;
}

// Calls visit(row_warps, column_warps) for each arrangement of a block's warps.
template <class Visit>
void ForEachArrangement(const TiledMatrix& matrix, Visit visit) {
  for (int rows = 1; rows <= std::min(kMaxWarps, matrix.row_units()); ++rows) {
    const int most_columns = std::min(kMaxWarps / rows, matrix.column_tiles());
    for (int columns = 1; columns <= most_columns; columns *= 2) visit(rows, columns);
  }
}

std::optional<GemmPlan> ExpertPlan(const TiledMatrix& matrix, const ExpertWork& work, int octets,
                                   int row_warps, int column_warps, const GpuLimits& limits) {
  const int assignments = work.tokens * work.top_k;
  const bool reduced = work.routed == Routed::kReduced;
  GemmPlan plan{octets, row_warps, column_warps, reduced ? work.top_k : 1, column_warps};
  plan.token_blocks = reduced ? work.tokens : assignments;
  plan.token_lines = 1;
  if (work.routed == Routed::kGrouped) {
    // Only the device knows the offsets. Each expert leaves at most one block partly empty.
    plan.token_lines = 8 * octets;
    plan.token_blocks = std::min(assignments, assignments / plan.token_lines + work.experts);
  }
  return Complete(plan, matrix, CeilDiv(matrix.column_tiles(), column_warps), reduced,
                  SharedBudget(matrix.format, octets, limits));
}

// It depends on nothing that differs between the selected and the grouped kernels, since it fixes
// the order of the sums.
int ExpertColumnWarps(const TiledMatrix& matrix, ExpertWork work, const GpuLimits& limits) {
  if (limits.deterministic) return FixedExpertSegments(matrix, limits);
  const int units = matrix.row_units() * std::min(work.tokens * work.top_k, work.experts);
  // Short warps pay while all of them fit one wave; long ones, for a few waves more.
  const auto pays = [&](int warps) {
    const int steps = matrix.column_tiles() / warps;
    const int wave = 2 * kMaxWarps * limits.sm_count;
    return (steps >= 3 && units * warps <= wave) || (steps >= 8 && units * warps < 6 * wave);
  };
  work.routed = Routed::kGrouped;
  int warps = 1;
  while (warps < 4 && pays(2 * warps) && ExpertPlan(matrix, work, 1, 1, 2 * warps, limits)) {
    warps *= 2;
  }
  return warps;
}

// Roughly the clocks on the busiest multiprocessor: it only has to rank plans. The constants are
// fitted to `cuda_bench --sweep` on an H100, where two blocks hide each other's waits.
double EstimatedClocks(const GemmPlan& plan, const TiledMatrix& matrix, const GpuLimits& limits) {
  const int blocks = CeilDiv(plan.blocks(), limits.sm_count);
  const int together = std::min(blocks, TakesHalf(matrix.format, plan.octets, limits) ? 2 : 1);
  const double unit_clocks = std::max(80 + 13 * plan.octets, 52 * plan.octets - 100);
  const double step =
      together * (plan.threads() / 128.0 * unit_clocks + plan.stage_bytes / 400.0) + 1000;
  const double merged = plan.block_sums() * plan.splits;
  const double merge = plan.splits > 1 ? 2300 + std::min(merged, 12000 + merged / 8) : 0;
  return (Steps(plan, matrix) * step + 7500) * blocks / together + merge;
}

// With `segments` 0, in any order of summation.
std::vector<GemmPlan> MmaCandidates(const TiledMatrix& matrix, int tokens, int octets, int segments,
                                    const GpuLimits& limits) {
  std::vector<GemmPlan> plans;
  const int budget = SharedBudget(matrix.format, octets, limits);
  ForEachArrangement(matrix, [&](int row_warps, int column_warps) {
    const int most_splits = std::min(kMaxSplits, matrix.column_tiles() / column_warps);
    for (int splits = 1; splits <= most_splits; splits *= 2) {
      GemmPlan wanted{octets, row_warps, column_warps, splits, column_warps * splits};
      if (segments > 0 && (wanted.segments != segments || std::min(column_warps, splits) > 1)) {
        continue;
      }
      wanted.token_blocks = CeilDiv(tokens, 8 * octets);
      wanted.token_lines = octets == 1 ? std::min(tokens, 8) : 8 * octets;
      std::optional<GemmPlan> plan =
          Complete(wanted, matrix, Steps(wanted, matrix), splits > 1, budget);
      if (!plan) continue;
      plans.push_back(TakesHalf(matrix.format, octets, limits) ? InHalves(*plan, limits) : *plan);
    }
  });
  return plans;
}

GemmPlan Fastest(const std::vector<GemmPlan>& plans, const TiledMatrix& matrix,
                 const GpuLimits& limits) {
  NIBBLE_CHECK(!plans.empty());  // One row warp with one octet always fits.
  return std::ranges::min(plans, {}, [&](const GemmPlan& plan) {
    return plan.kind == GemmKind::kMma ? EstimatedClocks(plan, matrix, limits)
                                       : EstimatedQmmClocks(plan, matrix, limits);
  });
}

// Each token reads the matrix for itself.
bool SuitsGemv(const TiledMatrix& matrix, int tokens) {
  return tokens == 1 || matrix.bytes() * tokens <= kMaxRereadBytes;
}

// Its rows alone give each multiprocessor's warps enough to do for one token.
bool IsTall(const TiledMatrix& matrix, const GpuLimits& limits) {
  return matrix.rows >= 12 * kTileRows * limits.sm_count;
}

// What every launch must have in deterministic mode: as many as suit a few tokens, where the warps
// of one block take them. But each costs the wgmma kernel time, and the others room for many
// tokens.
int FixedSegments(const TiledMatrix& matrix, const GpuLimits& limits) {
  if (!limits.deterministic) return 0;
  if (limits.wgmma && IsTall(matrix, limits)) return 1;
  // A matrix with few rows needs the most, to spread over the GPU.
  const bool few_rows = matrix.rows <= kTileRows * limits.sm_count;
  if (limits.wgmma && few_rows && matrix.column_tiles() >= kMaxWarps) return kMaxWarps;
  const int most = HasRoomFor16Octets(limits) ? 4 : 2;
  std::vector<GemmPlan> plans = MmaCandidates(matrix, 8, 1, 0, limits);
  std::erase_if(plans,
                [&](const GemmPlan& plan) { return plan.splits > 1 || plan.segments > most; });
  return Fastest(plans, matrix, limits).segments;
}

// With the most octets that have any.
std::vector<GemmPlan> WidestMmaCandidates(const TiledMatrix& matrix, int tokens, int segments,
                                          const GpuLimits& limits) {
  std::vector<GemmPlan> plans;
  for (int octets = OctetsFor(tokens, limits); octets > 0 && plans.empty(); octets /= 2) {
    plans = MmaCandidates(matrix, tokens, octets, segments, limits);
  }
  return plans;
}

}  // namespace

int FixedExpertSegments(const TiledMatrix& matrix, const GpuLimits& limits) {
  if (!limits.deterministic) return 0;
  int segments = 1;
  while (segments < 4 && matrix.column_tiles() >= (segments == 1 ? 12 : 64) &&
         ExpertPlan(matrix, {Routed::kGrouped, 1, 1, 1}, 1, 1, 2 * segments, limits)) {
    segments *= 2;
  }
  return segments;
}

std::string Describe(const GemmPlan& plan) {
  constexpr const char* kKinds[] = {"mma", "narrow", "wide", "vector"};
  return absl::StrFormat("%s, %d octets, warps %d x %d, %d splits of %d segments",
                         kKinds[static_cast<int>(plan.kind)], plan.octets, plan.row_warps,
                         plan.column_warps, plan.splits, plan.segments);
}

std::vector<GemmPlan> GemmCandidates(const TiledMatrix& matrix, int tokens,
                                     const GpuLimits& limits) {
  const int segments = FixedSegments(matrix, limits);
  std::vector<GemmPlan> plans = WidestMmaCandidates(matrix, tokens, segments, limits);
  std::ranges::copy(QmmCandidates(matrix, tokens, segments, limits), std::back_inserter(plans));
  if (SuitsGemv(matrix, tokens)) {
    std::ranges::copy(GemvCandidates(matrix, {Routed::kNo, tokens}, segments, limits),
                      std::back_inserter(plans));
  }
  return plans;
}

GemmPlan PlanGemm(const TiledMatrix& matrix, int tokens, const GpuLimits& limits) {
  const int segments = FixedSegments(matrix, limits);
  if (SuitsGemv(matrix, tokens)) {
    if (const auto plan = PlanGemv(matrix, {Routed::kNo, tokens}, segments, limits)) return *plan;
  }
  // Where latency decides, a block should neither wait for another nor share its multiprocessor.
  const int few_tokens = matrix.rows <= kShortRows      ? kShortTokens
                         : matrix.bytes() <= kTinyBytes ? kTinyTokens
                                                        : 8;
  if (matrix.bytes() <= kSmallMatrixBytes && tokens <= few_tokens) {
    std::vector<GemmPlan> plans = MmaCandidates(matrix, tokens, 1, segments, limits);
    std::erase_if(plans, [&](const GemmPlan& plan) {
      return plan.splits > 1 || plan.blocks() > limits.sm_count;
    });
    if (!plans.empty()) return Fastest(plans, matrix, limits);
  }
  // With one segment, mma.sync has too few warps.
  const bool on_wgmma = limits.wgmma && (tokens >= kQmmFromTokens || segments == 1);
  return Fastest(on_wgmma ? QmmCandidates(matrix, tokens, segments, limits)
                          : WidestMmaCandidates(matrix, tokens, segments, limits),
                 matrix, limits);
}

std::vector<GemmPlan> ExpertCandidates(const TiledMatrix& matrix, const ExpertWork& work,
                                       const GpuLimits& limits) {
  std::vector<GemmPlan> plans;
  const bool grouped = work.routed == Routed::kGrouped && !work.few_tokens;
  for (int octets = 1; octets <= (grouped ? OctetsFor(work.tokens, limits) : 1); octets *= 2) {
    ForEachArrangement(matrix, [&](int row_warps, int column_warps) {
      const auto plan = ExpertPlan(matrix, work, octets, row_warps, column_warps, limits);
      if (plan) plans.push_back(*plan);
    });
  }
  if (work.routed == Routed::kGrouped) {
    std::ranges::copy(GroupedQmmCandidates(matrix, work, limits), std::back_inserter(plans));
  }
  return plans;
}

std::optional<GemmPlan> PlanExperts(const TiledMatrix& matrix, const ExpertWork& work,
                                    const GpuLimits& limits) {
  int octets = 1, column_warps = ExpertColumnWarps(matrix, work, limits);
  const bool any_order = !work.few_tokens && !limits.deterministic;
  if (work.routed == Routed::kGrouped && limits.wgmma &&
      work.tokens * work.top_k >= kQmmFromTokensPerExpert * work.experts) {
    return PlanGroupedQmm(matrix, work, any_order ? 1 : column_warps, limits);
  }
  if (work.routed == Routed::kGrouped && !work.few_tokens) {
    // Most experts should fit one block of tokens, or waste little of their last.
    const int mean_load = CeilDiv(work.tokens * work.top_k, work.experts);
    octets = OctetsFor(std::min(mean_load * 3 / 2, mean_load < 512 ? 64 : 128), limits);
    if (octets > 1 && any_order) column_warps = 1;
    while (octets > 1 && !ExpertPlan(matrix, work, octets, 1, column_warps, limits)) octets /= 2;
  }
  const auto largest = [&](int warps) -> std::optional<GemmPlan> {
    for (int rows = std::min(warps / column_warps, matrix.row_units()); rows > 0; --rows) {
      if (const auto plan = ExpertPlan(matrix, work, octets, rows, column_warps, limits))
        return plan;
    }
    return std::nullopt;
  };
  const std::optional<GemmPlan> plan = largest(kMaxWarps);
  if (plan && plan->blocks() <= 2 * limits.sm_count && TakesHalf(matrix.format, octets, limits)) {
    return InHalves(*plan, limits);
  }
  // Over several waves small blocks end more evenly, unless each has to build a table.
  return (column_warps > 1 || octets == 1) && matrix.format.rule != Rule::kTable
             ? largest(kMaxWarps / 2)
             : plan;
}

}  // namespace nibble::cuda
