#include "kernels/cuda/moe/few_tokens.h"

#include "base/check.h"
#include "kernels/cuda/launch/errors.h"

namespace nibble::cuda {
namespace {

const ExpertSet& FirstSet(const Bank* bank) {
  return static_cast<const CudaBank*>(bank)->sets.front();
}

std::optional<GemvPlan> PlanFor(const Bank* bank, const Routes& routes, const GpuLimits& limits) {
  const auto& stored = static_cast<const CudaBank&>(*bank);
  const BankShape& shape = bank->shape();
  if (stored.sets.size() > 1 || !stored.up_sets.empty() || shape.columns % kTileColumns != 0 ||
      stored.orders.size() > 0) {
    return std::nullopt;
  }
  const TiledMatrix& matrix = FirstSet(bank).tiles;
  return PlanGemv(matrix,
                  {shape.gated ? Routed::kSelected : Routed::kReduced, routes.tokens, routes.top_k},
                  FixedExpertSegments(matrix, limits), limits);
}

}  // namespace

bool FewTokenMixture::CanRun(const GpuLimits& limits) const {
  const Routes routes = router.all_routes();
  // Each assignment gets whole blocks, so with a few more than half as many as SMs, nearly half
  // would idle.
  const bool spreads = !router.has_shared || 2 * routes.assignments() <= limits.sm_count;
  return routes.tokens <= kMaxGemvTokens && router.routes.experts <= kMaxGemvExperts && spreads &&
         PlanFor(gate_up, routes, limits) && PlanFor(down, routes, limits);
}

absl::Status FewTokenMixture::Enqueue(const Queue& queue, const float* scores, int32_t* selected,
                                      const Bf16* x, Bf16* gated,
                                      const ExpertFusion& fusion) const {
  const auto launch = [&](const Bank* bank, const Gemm& gemm) {
    const std::optional<GemvPlan> plan = PlanFor(bank, router.all_routes(), queue.limits);
    NIBBLE_CHECK(plan.has_value());
    return ToStatus(LaunchGemm(queue, gemm, *plan), "launch an expert product");
  };
  const int tokens = router.routes.tokens;
  Gemm first = Gemm::OfExperts(FirstSet(gate_up).tiles, x, tokens,
                               ExpertRoutes::SelectedByScores(router, scores, selected),
                               Epilogue::Gated(gated, activation));
  first.norm = fusion.norm;
  first.epilogue.bias = FirstSet(gate_up).biases.data();
  RETURN_IF_ERROR(launch(gate_up, first));

  Gemm second =
      Gemm::OfExperts(FirstSet(down).tiles, gated, tokens,
                      ExpertRoutes::ReducedByScores(router, scores, scales), fusion.output);
  second.routes.readable_early = true;
  second.routes.pick_biases = FirstSet(down).biases.data();
  return launch(down, second);
}

}  // namespace nibble::cuda
