#include "kernels/cuda/experts.h"

#include "base/check.h"
#include "kernels/cuda/elementwise.h"
#include "kernels/cuda/gemv_plan.h"
#include "kernels/cuda/routing.h"

namespace nibble::cuda {
namespace {

// One kernel's products: a launch for each set of experts.
class BankProducts {
 public:
  BankProducts(const Queue& queue, const BankProduct& params, const Bank* bank,
               std::span<std::byte> workspace, const ExpertFusion& fusion)
      : queue_(queue),
        params_(params),
        bank_(static_cast<const CudaBank&>(*bank)),
        workspace_(workspace.data()),
        gemm_{.norm = params.bank.gated ? fusion.norm : NormInput{},
              .routes = {.top_k = params.routes.top_k,
                         .experts = params.routes.experts,
                         .x_by_token = params.bank.gated,
                         .are_final = !params.bank.gated && fusion.output.has_value(),
                         .rounds_parts = fusion.output.has_value()}} {}

  ExpertRoutes& routes() { return gemm_.routes; }
  // What the input has left of it: room for an fp32 for each assignment and row.
  std::byte* workspace() const { return workspace_; }

  absl::Status SetInput(std::span<const Bf16> x) {
    gemm_.x = x.data();
    const int columns = params_.bank.columns, pitch = RoundUp(columns, kTileColumns);
    if (IsGemmInput(x.data(), columns)) return absl::OkStatus();
    const size_t rows = x.size() / columns;
    auto* padded = reinterpret_cast<Bf16*>(workspace_);
    workspace_ += rows * pitch * sizeof(Bf16);
    gemm_.x = padded;
    return ToStatus(LaunchPad(queue_, x.data(), static_cast<int>(rows), columns, padded, pitch),
                    "pad an input");
  }

  absl::Status Gated(Routed routed, std::span<Bf16> y) {
    if (bank_.up_sets.empty()) {
      return Multiply(bank_.sets, routed,
                      {.kind = Epilogue::Kind::kGated,
                       .y = y.data(),
                       .gelu = params_.activation == Activation::kGeluTanh});
    }
    const std::span up(reinterpret_cast<Bf16*>(workspace_), y.size());
    RETURN_IF_ERROR(Multiply(bank_.sets, routed, {Epilogue::Kind::kBf16, y.data()}));
    RETURN_IF_ERROR(Multiply(bank_.up_sets, routed, {Epilogue::Kind::kBf16, up.data()}));
    const GatedActivationParams gate{static_cast<int>(params_.routes.assignments()),
                                     params_.bank.rows, params_.activation};
    return ToStatus(Enqueue(queue_, gate, {y, up, y}), "launch a gated activation");
  }

  absl::Status Multiply(Routed routed, const Epilogue& epilogue) {
    return Multiply(bank_.sets, routed, epilogue);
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

  absl::Status Multiply(const std::vector<ExpertSet>& sets, Routed routed,
                        const Epilogue& epilogue) {
    gemm_.routes.routed = routed;
    gemm_.epilogue = epilogue;
    gemm_.tokens = params_.routes.tokens * (routed == Routed::kReduced ? 1 : params_.routes.top_k);
    for (const ExpertSet& set : sets) {
      gemm_.matrix = set.tiles;
      gemm_.routes.indices = set.indices.data();
      const std::optional<GemmPlan> plan = Plan(set, routed);
      NIBBLE_CHECK(plan.has_value());
      RETURN_IF_ERROR(ToStatus(LaunchGemm(queue_, gemm_, *plan), "launch an expert product"));
    }
    return absl::OkStatus();
  }

  const Queue& queue_;
  const BankProduct& params_;
  const CudaBank& bank_;
  std::byte* workspace_;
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
      shape.columns % kTileColumns != 0) {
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
  routes.are_final = true;
  NIBBLE_CHECK(fusion.output.has_value());
  return launch(down, {FirstExpert(down), gated, tokens, {}, *fusion.output, routes});
}

size_t CudaBank::bytes() const {
  size_t bytes = 0;
  for (const auto* list : {&sets, &up_sets}) {
    for (const ExpertSet& set : *list) bytes += set.memory.size();
  }
  return bytes;
}

absl::Status Enqueue(const Queue& queue, const SelectedGateUpParams& params,
                     const SelectedGateUpBuffers& buffers, const ExpertFusion& fusion) {
  BankProducts products(queue, params, buffers.bank, buffers.workspace, fusion);
  products.routes().selected = buffers.selected.data();
  RETURN_IF_ERROR(products.SetInput(buffers.x));
  return products.Gated(Routed::kSelected, buffers.y);
}

absl::Status Enqueue(const Queue& queue, const SelectedReduceParams& params,
                     const SelectedReduceBuffers& buffers, const ExpertFusion& fusion) {
  BankProducts products(queue, params, buffers.bank, buffers.workspace, fusion);
  products.routes().selected = buffers.selected.data();
  products.routes().weights = buffers.routing.data();
  RETURN_IF_ERROR(products.SetInput(buffers.x));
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
  BankProducts products(queue, params, buffers.bank, buffers.workspace, fusion);
  products.routes().offsets = buffers.offsets.data();
  products.routes().sources = buffers.sources.data();
  RETURN_IF_ERROR(products.SetInput(buffers.x));
  if (!params.bank.gated) {
    return products.Multiply(Routed::kGrouped, {fusion.parts(), buffers.y.data()});
  }
  return products.Gated(Routed::kGrouped, {reinterpret_cast<Bf16*>(buffers.y.data()),
                                           buffers.y.size() / sizeof(Bf16)});
}

}  // namespace nibble::cuda
