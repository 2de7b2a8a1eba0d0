// The fused kernels of an MoE layer.
#include "kernels/cuda/fused/fused.h"
#include "kernels/cuda/fused/parts.h"
#include "kernels/cuda/moe/routing.h"
#include "kernels/spec/buffer_check.h"

namespace nibble::cuda {
namespace {

absl::StatusOr<ExpertFusion> FusionOf(const char* kernel, const RmsNormSpec& norm,
                                      std::span<Bf16> residual, std::span<const float> next_weight,
                                      const NormState& state, const MixtureDetour& detour) {
  ASSIGN_OR_RETURN(const Epilogue epilogue, ResidualEpilogue(kernel, norm->rows, norm->columns,
                                                             residual, next_weight, state));
  RETURN_IF_ERROR(CheckBuffers(
      kernel, {{"given", detour.given.size(), detour.given.empty() ? 0 : residual.size()},
               {"branch", detour.branch.size(), detour.branch.empty() ? 0 : residual.size()}}));
  return ExpertFusion{
      detour.given.empty() ? NormInput{state.squares.data(), norm->eps} : NormInput{},
      detour.branch.empty() ? epilogue : Epilogue::Store(detour.branch.data())};
}

}  // namespace

absl::Status MixIntoResidual(CudaDevice& device, const RmsNormSpec& norm, std::span<Bf16> residual,
                             std::span<const float> next_weight, const NormState& state,
                             const MixtureOperations& experts, const MixtureDetour& detour) {
  ASSIGN_OR_RETURN(const ExpertFusion fusion,
                   FusionOf("fused mixture", norm, residual, next_weight, state, detour));
  return ForEachOperation(experts, [&](const auto& operation) {
    RETURN_IF_ERROR(operation.params.Validate());
    RETURN_IF_ERROR(operation.buffers.Check(operation.params));
    return EnqueueExperts(device.queue(), operation.params, operation.buffers, &fusion);
  });
}

absl::Status Route(CudaDevice& device, const Router& router, const RouterBuffers& buffers,
                   const ExpertSortBuffers* sort) {
  if (router.scaled && router.has_shared)
    return Invalid("fused router: a shared expert has no scale");
  const RouterParams all{router.all_routes(), router.renormalize, router.scaled};
  RETURN_IF_ERROR(all.Validate());
  RETURN_IF_ERROR(buffers.Check(all));
  if (sort != nullptr && CanRouteAndSort(router)) {
    RETURN_IF_ERROR(sort->Check({all.routes}));
    return ToStatus(LaunchRouteAndSort(device.queue(), router, buffers, *sort),
                    "launch the router");
  }
  RETURN_IF_ERROR(ToStatus(LaunchRouter(device.queue(), router, buffers), "launch the router"));
  return sort != nullptr ? Execute(device, ExpertSortParams{all.routes}, *sort) : absl::OkStatus();
}

absl::Status MixFewIntoResidual(CudaDevice& device, const RmsNormSpec& norm,
                                std::span<Bf16> residual, std::span<const float> next_weight,
                                const NormState& state, const FewTokenMixture& mixture,
                                std::span<const float> scores, std::span<int32_t> selected,
                                std::span<Bf16> gated, const MixtureDetour& detour) {
  constexpr char kKernel[] = "fused mixture of a few tokens";
  if (!mixture.CanRun(device.queue().limits)) return Invalid(kKernel, ": it has no such form here");
  const Routes routes = mixture.router.all_routes();
  if (norm->rows != routes.tokens || norm->columns != mixture.down->shape().rows)
    return Invalid(kKernel, ": its output is not the residual stream");
  ASSIGN_OR_RETURN(const ExpertFusion fusion,
                   FusionOf(kKernel, norm, residual, next_weight, state, detour));
  RETURN_IF_ERROR(CheckBuffers(
      kKernel, {{"scores", scores.size(), static_cast<size_t>(routes.tokens) * routes.experts},
                {"selected", selected.size(), routes.assignments()},
                {"gated", gated.size(), routes.assignments() * mixture.gate_up->shape().rows}}));
  const Bf16* x = detour.given.empty() ? state.scaled.data() : detour.given.data();
  return mixture.Enqueue(device.queue(), scores.data(), selected.data(), x, gated.data(), fusion);
}

}  // namespace nibble::cuda
