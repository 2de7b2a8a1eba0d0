#include "kernels/cuda/matmul/plan.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/check.h"
#include "kernels/cuda/matmul/sm90/layout.h"

namespace nibble::cuda {
namespace {

constexpr int kWgmmaFromTokens = 9, kWgmmaFromTokensPerExpert = 6;
// With fewer tokens, reading the weights takes all the time, and rounding x would only add to it.
constexpr int kFp8FromTokens = 64, kFp8FromTokensPerExpert = 64;
constexpr size_t kMaxRereadBytes = 16 << 20;
// A matrix with this few rows is an MoE router's, with a shared expert's gate, and stays on
// mma.sync up to this many tokens.
constexpr int kRouterRows = 256 + 1, kRouterTokens = 256;
// Likewise, a matrix this small is a shared expert's.
constexpr int kSharedExpertBytes = 2 << 20, kSharedExpertTokens = 32;

template <class Plan>
Plan Fastest(const std::vector<Plan>& plans, const TiledMatrix& matrix, const GpuLimits& limits) {
  NIBBLE_CHECK(!plans.empty());  // The smallest work tile always fits.
  return std::ranges::min(plans, {},
                          [&](const Plan& plan) { return EstimatedClocks(plan, matrix, limits); });
}

template <class Plan>
void Append(const std::vector<Plan>& more, std::vector<GemmPlan>& plans) {
  plans.insert(plans.end(), more.begin(), more.end());
}

// In the GEMV each token reads the matrix for itself, so it takes several only of a tiny matrix.
bool SuitsGemv(const TiledMatrix& matrix, int tokens) {
  return tokens == 1 || matrix.bytes() * tokens <= kMaxRereadBytes;
}

// Whether the rows alone, without split-K, give every SM's warps enough to do for one token.
bool IsTall(const TiledMatrix& matrix, const GpuLimits& limits) {
  return matrix.rows >= 12 * kTileRows * limits.sm_count;
}

// Returns the segments that every unrouted product with this matrix has in deterministic mode, and
// 0 outside it. It is a compromise: a few tokens want many, so that a block's warps can share them,
// but each segment costs the wgmma kernel time and the mma.sync kernel room for tokens.
int FixedSegments(const TiledMatrix& matrix, const GpuLimits& limits) {
  if (!limits.deterministic) return 0;
  if (limits.wgmma && IsTall(matrix, limits)) return 1;
  // A matrix with few rows needs the most, to spread over the GPU.
  const bool few_rows = matrix.rows <= kTileRows * limits.sm_count;
  if (limits.wgmma && few_rows && matrix.column_tiles() >= kMaxMmaWarps) return kMaxMmaWarps;
  const int most = HasRoomFor16TokenTiles(limits) ? 4 : 2;
  std::vector<MmaPlan> plans = MmaCandidates(matrix, 8, 1, 0, limits);
  std::erase_if(plans,
                [&](const MmaPlan& plan) { return plan.splits > 1 || plan.segments > most; });
  return Fastest(plans, matrix, limits).segments;
}

std::string Text(const GemvPlan& plan) {
  return absl::StrFormat("GEMV, warps %d x %d, %d segments", plan.row_warps, plan.column_warps,
                         plan.segments);
}
std::string Text(const MmaPlan& plan) {
  return absl::StrFormat("mma.sync, %d tokens, warps %d x %d, %d splits of %d segments",
                         8 * plan.token_tiles, plan.row_warps, plan.column_warps, plan.splits,
                         plan.segments);
}
std::string Text(const WgmmaPlan& plan) {
  return absl::StrFormat("%s-SM wgmma, %d tokens, %d splits of %d segments%s%s",
                         plan.size == BlockSize::kHalfSm ? "half" : "whole", plan.token_lines,
                         plan.splits, plan.segments, plan.cluster > 1 ? ", in pairs" : "",
                         plan.fp8 ? ", FP8" : "");
}

}  // namespace

std::string Describe(const GemmPlan& plan) {
  return std::visit([](const auto& typed) { return Text(typed); }, plan);
}

GemmPlan PlanGemm(const TiledMatrix& matrix, int tokens, const GpuLimits& limits) {
  const int segments = FixedSegments(matrix, limits);
  if (SuitsGemv(matrix, tokens)) {
    if (const auto plan = PlanGemv(matrix, {Routed::kNo, tokens}, segments, limits)) return *plan;
  }
  // Where latency decides, a block should neither wait for another nor share its SM.
  const int few_tokens = matrix.rows <= kRouterRows             ? kRouterTokens
                         : matrix.bytes() <= kSharedExpertBytes ? kSharedExpertTokens
                                                                : 8;
  if (matrix.bytes() <= kSmallMatrixBytes && tokens <= few_tokens) {
    std::vector<MmaPlan> plans = MmaCandidates(matrix, tokens, 1, segments, limits);
    std::erase_if(plans, [&](const MmaPlan& plan) {
      return plan.splits > 1 || plan.blocks() > limits.sm_count;
    });
    if (!plans.empty()) return Fastest(plans, matrix, limits);
  }
  // With one segment, mma.sync has too few warps to keep the memory busy.
  if (limits.wgmma && (tokens >= kWgmmaFromTokens || segments == 1)) {
    return Fastest(WgmmaCandidates(matrix, tokens, segments, limits), matrix, limits);
  }
  return Fastest(WidestMmaCandidates(matrix, tokens, segments, limits), matrix, limits);
}

std::optional<GemmPlan> PlanExperts(const TiledMatrix& matrix, const ExpertWork& work,
                                    const GpuLimits& limits) {
  if (work.routed == Routed::kGrouped && limits.wgmma &&
      work.tokens * work.top_k >= kWgmmaFromTokensPerExpert * work.experts) {
    const bool any_order = !work.few_tokens && !limits.deterministic;
    return PlanGroupedWgmma(matrix, work, any_order ? 1 : ExpertSegments(matrix, work, limits),
                            limits);
  }
  return PlanMmaExperts(matrix, work, limits);
}

std::optional<WgmmaPlan> PlanFp8Gemm(const TiledMatrix& matrix, int tokens,
                                     const GpuLimits& limits) {
  if (!limits.fp8_activations || !matrix.takes_fp8_inputs || tokens < kFp8FromTokens)
    return std::nullopt;
  return Fastest(WgmmaCandidates(matrix, tokens, 0, limits, /*fp8=*/true), matrix, limits);
}

std::optional<WgmmaPlan> PlanFp8Experts(const TiledMatrix& matrix, const ExpertWork& work,
                                        const GpuLimits& limits) {
  const int assignments = work.tokens * work.top_k;
  if (!limits.fp8_activations || !matrix.takes_fp8_inputs || work.routed != Routed::kGrouped ||
      assignments < kFp8FromTokensPerExpert * work.experts || assignments > kMaxNormTokens) {
    return std::nullopt;
  }
  return PlanGroupedWgmma(matrix, work, 1, limits, /*fp8=*/true);
}

std::vector<GemmPlan> GemmCandidates(const TiledMatrix& matrix, int tokens,
                                     const GpuLimits& limits) {
  const int segments = FixedSegments(matrix, limits);
  std::vector<GemmPlan> plans;
  Append(WidestMmaCandidates(matrix, tokens, segments, limits), plans);
  Append(WgmmaCandidates(matrix, tokens, segments, limits), plans);
  if (SuitsGemv(matrix, tokens)) {
    Append(GemvCandidates(matrix, {Routed::kNo, tokens}, segments, limits), plans);
  }
  return plans;
}

std::vector<GemmPlan> ExpertCandidates(const TiledMatrix& matrix, const ExpertWork& work,
                                       const GpuLimits& limits) {
  std::vector<GemmPlan> plans;
  Append(MmaExpertCandidates(matrix, work, limits), plans);
  if (work.routed == Routed::kGrouped) Append(GroupedWgmmaCandidates(matrix, work, limits), plans);
  return plans;
}

bool CanRunBesideAdapters(const GemmPlan& plan, int tokens) {
  // A whole-SM block would find no room beside the adapters' kernels. With more tokens, a launch
  // for the norm scales would come between them and the product.
  const auto* wgmma = std::get_if<WgmmaPlan>(&plan);
  return std::holds_alternative<GemvPlan>(plan) ||
         (wgmma != nullptr && wgmma->size == BlockSize::kHalfSm && tokens <= kOwnNormTokens);
}

}  // namespace nibble::cuda
