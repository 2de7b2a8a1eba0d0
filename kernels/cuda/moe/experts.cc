#include "kernels/cuda/moe/experts.h"

#include "base/check.h"
#include "kernels/cuda/launch/errors.h"
#include "kernels/cuda/matmul/copy_input.h"
#include "kernels/cuda/matmul/round_input.h"
#include "kernels/cuda/moe/combine.h"
#include "kernels/spec/buffer_check.h"
#include "kernels/spec/elementwise.h"

namespace nibble::cuda {
namespace {

// The launches of one operation with a bank.
class BankProducts {
 public:
  BankProducts(const Queue& queue, const BankProduct& params, const Bank* bank,
               std::span<const Bf16> x, std::span<std::byte> workspace, const ExpertFusion* fusion)
      : queue_(queue),
        params_(params),
        bank_(static_cast<const CudaBank&>(*bank)),
        x_(x.data()),
        copy_(reinterpret_cast<Bf16*>(workspace.data())),
        workspace_(workspace.data() + params.routes.assignments() *
                                          RoundUp(params.bank.columns, kTileColumns) *
                                          sizeof(Bf16)),
        fusion_(fusion) {}

  // The workspace begins with room for a copy of the input. This is the rest, which has an fp32 for
  // each assignment and row.
  std::byte* workspace() const { return workspace_; }

  absl::Status Gated(const ExpertRoutes& routes, std::span<Bf16> y) const {
    if (bank_.up_sets.empty())
      return Multiply(routes, Epilogue::Gated(y.data(), params_.activation));
    const std::span up(reinterpret_cast<Bf16*>(workspace_), y.size());
    RETURN_IF_ERROR(Multiply(routes, Epilogue::Store(y.data())));
    RETURN_IF_ERROR(Multiply(bank_.up_sets, bank_.up_orders, routes, Epilogue::Store(up.data())));
    const GatedActivationParams gate{static_cast<int>(params_.routes.assignments()),
                                     params_.bank.rows, params_.activation};
    return ToStatus(Enqueue(queue_, gate, {y, up, y}), "launch a gated activation");
  }

  // Stores each assignment's product, in the type that Combine reads.
  absl::Status Parts(const ExpertRoutes& routes, void* parts) const {
    return Multiply(routes, fusion_ != nullptr ? Epilogue::Store(static_cast<Bf16*>(parts))
                                               : Epilogue::Store(static_cast<float*>(parts)));
  }

  absl::Status Multiply(const ExpertRoutes& routes, const Epilogue& epilogue) const {
    return Multiply(bank_.sets, bank_.orders, routes, epilogue);
  }

  // Whether one launch can multiply and add up all of a token's picks.
  bool CanReduce() const {
    return bank_.sets.size() == 1 && !params_.bank.biased &&
           Plan(bank_.sets.front(), Routed::kReduced).has_value();
  }

 private:
  ExpertWork WorkOf(Routed routed) const {
    const auto [tokens, experts, top_k] = params_.routes;
    return {routed, tokens, top_k, experts, tokens <= kMaxSelectedTokens};
  }
  std::optional<GemmPlan> Plan(const ExpertSet& set, Routed routed) const {
    return PlanExperts(set.tiles, WorkOf(routed), queue_.limits);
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
                        columns, copy_);
    }
    gemm.x = copy_;
    return ToStatus(error, "prepare an input");
  }

  // The TMA loads x faster than the kernel can gather it. On an H100 that just pays for a sorted
  // copy when 1,536 rows multiply it.
  bool RepaysGathering(const Gemm& gemm, const GemmPlan& plan) const {
    constexpr int kLeastRows = 2048;
    const auto* wgmma = std::get_if<WgmmaPlan>(&plan);
    return wgmma != nullptr && wgmma->size == BlockSize::kWholeSm && gemm.routes.x_by_token &&
           gemm.x == x_ && gemm.matrix.rows >= kLeastRows;
  }

  absl::Status Gather(Gemm& gemm) const {
    const int columns = params_.bank.columns;
    const CopyRowsBuffers buffers{.x = {x_, Elements(gemm.x_rows(), columns)},
                                  .y = {copy_, Elements(gemm.tokens, columns)},
                                  .sources = {gemm.routes.sources, Elements(gemm.tokens, 1)}};
    gemm.x = copy_;
    gemm.routes.x_is_gathered = true;
    return ToStatus(
        Enqueue(queue_, CopyRowsParams{gemm.tokens, columns, columns, columns}, buffers),
        "gather an input");
  }

  absl::Status Multiply(const std::vector<ExpertSet>& sets, const Array<int32_t>& orders,
                        const ExpertRoutes& routes, const Epilogue& epilogue) const {
    Gemm gemm = Gemm::OfExperts(sets.front().tiles, x_, params_.routes.tokens, routes, epilogue);
    gemm.routes.x_by_token = params_.bank.gated;
    gemm.epilogue.bias = sets.front().biases.data();
    if (fusion_ != nullptr && params_.bank.gated) {
      gemm.norm = fusion_->norm;
    } else if (fusion_ != nullptr) {
      gemm.routes.readable_early = true;
      gemm.routes.rounds_parts = true;
    }
    if (sets.size() == 1 && orders.size() == 0 && IsGemmInput(gemm.x, params_.bank.columns)) {
      if (const auto plan = PlanFp8Experts(gemm.matrix, WorkOf(routes.routed), queue_.limits)) {
        RETURN_IF_ERROR(ToStatus(LaunchRoundToFp8(queue_, gemm, copy_), "round an input"));
        return ToStatus(LaunchGemm(queue_, gemm, *plan), "launch an expert product");
      }
    }
    RETURN_IF_ERROR(PrepareInput(gemm, orders));
    for (const ExpertSet& set : sets) {
      gemm.matrix = set.tiles;
      gemm.routes.indices = set.indices.data();
      gemm.epilogue.bias = set.biases.data();
      const std::optional<GemmPlan> plan = Plan(set, routes.routed);
      NIBBLE_CHECK(plan.has_value());
      if (sets.size() == 1 && RepaysGathering(gemm, *plan)) RETURN_IF_ERROR(Gather(gemm));
      RETURN_IF_ERROR(ToStatus(LaunchGemm(queue_, gemm, *plan), "launch an expert product"));
    }
    return absl::OkStatus();
  }

  const Queue& queue_;
  const BankProduct& params_;
  const CudaBank& bank_;
  const Bf16* const x_;
  Bf16* const copy_;
  std::byte* const workspace_;
  const ExpertFusion* const fusion_;
};

Epilogue OutputOf(const ExpertFusion* fusion, std::span<Bf16> y) {
  return fusion != nullptr ? fusion->output : Epilogue::Store(y.data());
}

// Adds up what BankProducts::Parts stored.
absl::Status Combine(const Queue& queue, const ExpertCombineParams& params, const void* parts,
                     const int32_t* places, const float* routing, std::span<Bf16> y,
                     const ExpertFusion* fusion) {
  const CombineRoutes routes{params.routes.top_k, places, routing,
                             /*readable_early=*/fusion != nullptr};
  const auto launch = [&](const auto* typed) {
    return LaunchCombine(queue, params, typed, routes, OutputOf(fusion, y));
  };
  return ToStatus(fusion != nullptr ? launch(static_cast<const Bf16*>(parts))
                                    : launch(static_cast<const float*>(parts)),
                  "launch a sum of experts");
}

}  // namespace

absl::Status EnqueueExperts(const Queue& queue, const SelectedGateUpParams& params,
                            const SelectedGateUpBuffers& buffers, const ExpertFusion* fusion) {
  const BankProducts products(queue, params, buffers.bank, buffers.x, buffers.workspace, fusion);
  return products.Gated(ExpertRoutes::Selected(params.routes, buffers.selected.data()), buffers.y);
}

absl::Status EnqueueExperts(const Queue& queue, const SelectedReduceParams& params,
                            const SelectedReduceBuffers& buffers, const ExpertFusion* fusion) {
  const BankProducts products(queue, params, buffers.bank, buffers.x, buffers.workspace, fusion);
  const int32_t* selected = buffers.selected.data();
  const float* routing = buffers.routing.data();
  if (products.CanReduce()) {
    return products.Multiply(ExpertRoutes::Reduced(params.routes, selected, routing),
                             OutputOf(fusion, buffers.y));
  }
  std::byte* parts = products.workspace();
  RETURN_IF_ERROR(products.Parts(ExpertRoutes::Selected(params.routes, selected), parts));
  return Combine(queue, {params.routes, params.bank.rows}, parts, /*places=*/nullptr, routing,
                 buffers.y, fusion);
}

absl::Status EnqueueExperts(const Queue& queue, const GroupedLinearParams& params,
                            const GroupedLinearBuffers& buffers, const ExpertFusion* fusion) {
  const BankProducts products(queue, params, buffers.bank, buffers.x, buffers.workspace, fusion);
  const auto routes =
      ExpertRoutes::Grouped(params.routes, buffers.offsets.data(), buffers.sources.data());
  if (!params.bank.gated) return products.Parts(routes, buffers.y.data());
  return products.Gated(
      routes, {reinterpret_cast<Bf16*>(buffers.y.data()), buffers.y.size() / sizeof(Bf16)});
}

absl::Status EnqueueExperts(const Queue& queue, const ExpertCombineParams& params,
                            const ExpertCombineBuffers& buffers, const ExpertFusion* fusion) {
  return Combine(queue, params, buffers.parts.data(), buffers.places.data(), buffers.routing.data(),
                 buffers.y, fusion);
}

}  // namespace nibble::cuda
