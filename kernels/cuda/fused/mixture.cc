// The fused kernels of an MoE layer.
#include "kernels/cuda/fused/fused.h"
#include "kernels/cuda/fused/parts.h"
#include "kernels/cuda/moe/routing.h"
#include "kernels/spec/buffer_check.h"

namespace nibble::cuda {

absl::Status MixIntoResidual(CudaDevice& device, const RmsNormSpec& norm, std::span<Bf16> residual,
                             std::span<const float> next_weight, const NormState& state,
                             const MixtureOperations& experts) {
  ASSIGN_OR_RETURN(
      const Epilogue epilogue,
      ResidualEpilogue("fused mixture", norm->rows, norm->columns, residual, next_weight, state));
  const ExpertFusion fusion{{state.squares.data(), norm->eps}, epilogue};
  return ForEachOperation(experts, [&](const auto& operation) {
    RETURN_IF_ERROR(operation.params.Validate());
    RETURN_IF_ERROR(operation.buffers.Check(operation.params));
    return EnqueueExperts(device.queue(), operation.params, operation.buffers, &fusion);
  });
}

absl::Status RouteAndSort(CudaDevice& device, const RouterSpec& spec, const RouterBuffers& router,
                          const ExpertSortBuffers& sort) {
  constexpr char kKernel[] = "fused router";
  if (!CanRouteAndSort(*spec)) return Invalid(kKernel, ": it has no such form here");
  const size_t assignments = spec->routes.assignments(), experts = spec->routes.experts;
  RETURN_IF_ERROR(
      CheckBuffers(kKernel, {{"scores", router.scores.size(), spec->routes.tokens * experts},
                             {"selected", router.selected.size(), assignments},
                             {"routing", router.routing.size(), assignments},
                             {"offsets", sort.offsets.size(), experts + 1},
                             {"sources", sort.sources.size(), assignments},
                             {"places", sort.places.size(), assignments}}));
  return ToStatus(LaunchRouteAndSort(device.queue(), *spec, router, sort), "launch the router");
}

absl::Status MixFewIntoResidual(CudaDevice& device, const RmsNormSpec& norm,
                                std::span<Bf16> residual, std::span<const float> next_weight,
                                const NormState& state, const FewTokenMixture& mixture,
                                std::span<const float> scores, std::span<int32_t> selected,
                                std::span<Bf16> gated) {
  constexpr char kKernel[] = "fused mixture of a few tokens";
  if (!mixture.CanRun(device.queue().limits)) return Invalid(kKernel, ": it has no such form here");
  const Routes& routes = mixture.router.routes;
  ASSIGN_OR_RETURN(const Epilogue epilogue,
                   ResidualEpilogue(kKernel, routes.tokens, mixture.down->shape().rows, residual,
                                    next_weight, state));
  RETURN_IF_ERROR(CheckBuffers(
      kKernel, {{"scores", scores.size(), static_cast<size_t>(routes.tokens) * routes.experts},
                {"selected", selected.size(), routes.assignments()},
                {"gated", gated.size(), routes.assignments() * mixture.gate_up->shape().rows}}));
  return mixture.Enqueue(device.queue(), scores.data(), selected.data(), state.scaled.data(),
                         gated.data(), {{state.squares.data(), norm->eps}, epilogue});
}

}  // namespace nibble::cuda
