#include "kernels/cuda/moe/few_tokens.h"

#include "base/check.h"
#include "kernels/cuda/launch/errors.h"

namespace nibble::cuda {
namespace {

const TiledMatrix& FirstExpert(const Bank* bank) {
  return static_cast<const CudaBank*>(bank)->sets.front().tiles;
}

std::optional<GemvPlan> PlanFor(const Bank* bank, const Routes& routes, const GpuLimits& limits) {
  const auto& stored = static_cast<const CudaBank&>(*bank);
  const BankShape& shape = bank->shape();
  if (stored.sets.size() > 1 || !stored.up_sets.empty() || shape.experts > kMaxGemvExperts ||
      shape.columns % kTileColumns != 0 || stored.orders.size() > 0) {
    return std::nullopt;
  }
  const TiledMatrix& matrix = FirstExpert(bank);
  return PlanGemv(matrix,
                  {shape.gated ? Routed::kSelected : Routed::kReduced, routes.tokens, routes.top_k},
                  FixedExpertSegments(matrix, limits), limits);
}

}  // namespace

bool FewTokenMixture::CanRun(const GpuLimits& limits) const {
  return router.routes.tokens <= kMaxGemvTokens && PlanFor(gate_up, router.routes, limits) &&
         PlanFor(down, router.routes, limits);
}

absl::Status FewTokenMixture::Enqueue(const Queue& queue, const float* scores, int32_t* selected,
                                      const Bf16* x, Bf16* gated,
                                      const ExpertFusion& fusion) const {
  const auto launch = [&](const Bank* bank, const Gemm& gemm) {
    const std::optional<GemvPlan> plan = PlanFor(bank, router.routes, queue.limits);
    NIBBLE_CHECK(plan.has_value());
    return ToStatus(LaunchGemm(queue, gemm, *plan), "launch an expert product");
  };
  const int tokens = router.routes.tokens;
  Gemm first = Gemm::OfExperts(FirstExpert(gate_up), x, tokens,
                               ExpertRoutes::SelectedByScores(router, scores, selected),
                               Epilogue::Gated(gated, activation));
  first.norm = fusion.norm;
  RETURN_IF_ERROR(launch(gate_up, first));

  Gemm second =
      Gemm::OfExperts(FirstExpert(down), gated, tokens,
                      ExpertRoutes::ReducedByScores(router, scores, scales), fusion.output);
  second.routes.readable_early = true;
  return launch(down, second);
}

}  // namespace nibble::cuda
