#include "kernels/cuda/moe/experts.h"

#include "base/check.h"
#include "kernels/cuda/elementwise/elementwise.h"
#include "kernels/cuda/matmul/gemv/gemv_plan.h"
#include "kernels/cuda/matmul/reorder.h"
#include "kernels/cuda/moe/routing.h"

namespace nibble::cuda {
namespace {

// One kernel's products: a launch for each set of experts.
class BankProducts {
 public:
  BankProducts(const Queue& queue, const BankProduct& params, const Bank* bank,
               std::span<const Bf16> x, std::span<std::byte> workspace, const ExpertFusion& fusion)
      : queue_(queue),
        params_(params),
        bank_(static_cast<const CudaBank&>(*bank)),
        copy_(reinterpret_cast<Bf16*>(workspace.data())),
        workspace_(workspace.data() + params.routes.assignments() *
                                          RoundUp(params.bank.columns, kTileColumns) *
                                          sizeof(Bf16)),
        gemm_{.x = x.data(),
              .norm = params.bank.gated ? fusion.norm : NormInput{},
              .routes = {.top_k = params.routes.top_k,
                         .experts = params.routes.experts,
                         .x_by_token = params.bank.gated,
                         .readable_early = !params.bank.gated && fusion.output.has_value(),
                         .rounds_parts = fusion.output.has_value()}} {}

  ExpertRoutes& routes() { return gemm_.routes; }
  // What a copy of the input leaves of it: room for an fp32 for each assignment and row.
  std::byte* workspace() const { return workspace_; }

  absl::Status Gated(Routed routed, std::span<Bf16> y) {
    if (bank_.up_sets.empty()) {
      return Multiply(routed, {.kind = Epilogue::Kind::kGated,
                               .y = y.data(),
                               .gelu = params_.activation == Activation::kGeluTanh});
    }
    const std::span up(reinterpret_cast<Bf16*>(workspace_), y.size());
    RETURN_IF_ERROR(Multiply(routed, {Epilogue::Kind::kBf16, y.data()}));
    RETURN_IF_ERROR(
        Multiply(bank_.up_sets, bank_.up_orders, routed, {Epilogue::Kind::kBf16, up.data()}));
    const GatedActivationParams gate{static_cast<int>(params_.routes.assignments()),
                                     params_.bank.rows, params_.activation};
    return ToStatus(Enqueue(queue_, gate, {y, up, y}), "launch a gated activation");
  }

  absl::Status Multiply(Routed routed, const Epilogue& epilogue) {
    return Multiply(bank_.sets, bank_.orders, routed, epilogue);
  }

  // Whether one launch can do a whole reduction.
  bool Reduces() const {
    return bank_.sets.size() == 1 && Plan(bank_.sets.front(), Routed::kReduced).has_value();
  }

 private:
  std::optional<GemmPlan> Plan(const ExpertSet& set, Routed routed) const {
    const auto [tokens, experts, top_k] = params_.routes;
    return PlanExperts(set.tiles, {routed, tokens, top_k, experts, tokens <= kMaxSelectedTokens},
                       queue_.limits);
  }

  // Makes `gemm` read a copy of its x, where the kernels cannot read x itself.
  absl::Status PrepareInput(Gemm& gemm, const Array<int32_t>& orders) const {
    const int columns = params_.bank.columns;
    const auto assignments = static_cast<int>(params_.routes.assignments());
    cudaError_t error = cudaSuccess;
    if (orders.size() > 0) {
      error = LaunchReorder(queue_, gemm, assignments, orders.data(), copy_);
      gemm.routes.x_by_token = false;
      gemm.norm = {};
    } else if (IsGemmInput(gemm.x, columns)) {
      return absl::OkStatus();
    } else {
      error = LaunchPad(queue_, gemm.x, params_.bank.gated ? params_.routes.tokens : assignments,
                        columns, copy_, RoundUp(columns, kTileColumns));
    }
    gemm.x = copy_;
    return ToStatus(error, "prepare an input");
  }

  absl::Status Multiply(const std::vector<ExpertSet>& sets, const Array<int32_t>& orders,
                        Routed routed, const Epilogue& epilogue) const {
    Gemm gemm = gemm_;
    gemm.matrix = sets.front().tiles;
    gemm.routes.routed = routed;
    gemm.epilogue = epilogue;
    gemm.tokens = params_.routes.tokens * (routed == Routed::kReduced ? 1 : params_.routes.top_k);
    RETURN_IF_ERROR(PrepareInput(gemm, orders));
    for (const ExpertSet& set : sets) {
      gemm.matrix = set.tiles;
      gemm.routes.indices = set.indices.data();
      const std::optional<GemmPlan> plan = Plan(set, routed);
      NIBBLE_CHECK(plan.has_value());
      RETURN_IF_ERROR(ToStatus(LaunchGemm(queue_, gemm, *plan), "launch an expert product"));
    }
    return absl::OkStatus();
  }

  const Queue& queue_;
  const BankProduct& params_;
  const CudaBank& bank_;
  Bf16* const copy_;
  std::byte* const workspace_;
  Gemm gemm_;
};

const TiledMatrix& FirstExpert(const Bank* bank) {
  return static_cast<const CudaBank*>(bank)->sets.front().tiles;
}

std::optional<GemmPlan> PlanFewTokens(const Bank* bank, const Routes& routes,
                                      const GpuLimits& limits) {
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
  return router.routes.tokens <= kMaxGemvTokens && !router.scaled &&
         PlanFewTokens(gate_up, router.routes, limits) &&
         PlanFewTokens(down, router.routes, limits);
}

absl::Status FewTokenMixture::Enqueue(const Queue& queue, const float* scores, int32_t* selected,
                                      const Bf16* x, Bf16* gated,
                                      const ExpertFusion& fusion) const {
  const auto [tokens, experts, top_k] = router.routes;
  const auto launch = [&](const Bank* bank, const Gemm& gemm) {
    const std::optional<GemmPlan> plan = PlanFewTokens(bank, router.routes, queue.limits);
    NIBBLE_CHECK(plan.has_value());
    return ToStatus(LaunchGemm(queue, gemm, *plan), "launch an expert product");
  };
  ExpertRoutes routes{.routed = Routed::kSelected,
                      .top_k = top_k,
                      .experts = experts,
                      .scores = scores,
                      .renormalize = router.renormalize,
                      .chosen = selected};
  const Epilogue gate{
      .kind = Epilogue::Kind::kGated, .y = gated, .gelu = activation == Activation::kGeluTanh};
  RETURN_IF_ERROR(
      launch(gate_up, {FirstExpert(gate_up), x, tokens * top_k, fusion.norm, gate, routes}));
  routes.routed = Routed::kReduced;
  routes.readable_early = true;
  NIBBLE_CHECK(fusion.output.has_value());
  return launch(down, {FirstExpert(down), gated, tokens, {}, *fusion.output, routes});
}

size_t CudaBank::bytes() const {
  size_t bytes = orders.span().size_bytes() + up_orders.span().size_bytes();
  for (const auto* list : {&sets, &up_sets}) {
    for (const ExpertSet& set : *list) bytes += set.memory.size();
  }
  return bytes;
}

absl::Status Enqueue(const Queue& queue, const SelectedGateUpParams& params,
                     const SelectedGateUpBuffers& buffers, const ExpertFusion& fusion) {
  BankProducts products(queue, params, buffers.bank, buffers.x, buffers.workspace, fusion);
  products.routes().selected = buffers.selected.data();
  return products.Gated(Routed::kSelected, buffers.y);
}

absl::Status Enqueue(const Queue& queue, const SelectedReduceParams& params,
                     const SelectedReduceBuffers& buffers, const ExpertFusion& fusion) {
  BankProducts products(queue, params, buffers.bank, buffers.x, buffers.workspace, fusion);
  products.routes().selected = buffers.selected.data();
  products.routes().weights = buffers.routing.data();
  const Epilogue output = fusion.OutputOr(buffers.y);
  if (products.Reduces()) return products.Multiply(Routed::kReduced, output);

  std::byte* parts = products.workspace();
  RETURN_IF_ERROR(products.Multiply(Routed::kSelected, {fusion.parts(), parts}));
  return ToStatus(LaunchCombine(queue, {params.routes, params.bank.rows},
                                {fusion.parts(), parts, nullptr}, buffers.routing.data(), output),
                  "launch a sum of experts");
}

absl::Status Enqueue(const Queue& queue, const GroupedLinearParams& params,
                     const GroupedLinearBuffers& buffers, const ExpertFusion& fusion) {
  BankProducts products(queue, params, buffers.bank, buffers.x, buffers.workspace, fusion);
  products.routes().offsets = buffers.offsets.data();
  products.routes().sources = buffers.sources.data();
  if (!params.bank.gated) {
    return products.Multiply(Routed::kGrouped, {fusion.parts(), buffers.y.data()});
  }
  return products.Gated(Routed::kGrouped, {reinterpret_cast<Bf16*>(buffers.y.data()),
                                           buffers.y.size() / sizeof(Bf16)});
}

}  // namespace nibble::cuda
