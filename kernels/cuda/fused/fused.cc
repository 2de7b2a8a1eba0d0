#include "kernels/cuda/fused/fused.h"

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/elementwise/elementwise.h"
#include "kernels/cuda/matmul/sm90/qmm_layout.h"
#include "kernels/cuda/moe/routing.h"
#include "kernels/spec/buffer_check.h"

namespace nibble::cuda {
namespace {

absl::Status CheckState(const char* kernel, const NormState& state, size_t tokens, size_t width) {
  if (width % kTileColumns != 0) {
    return Invalid(kernel, ": a fused norm needs a width that is a multiple of ", kTileColumns,
                   ", not ", width);
  }
  return CheckBuffers(kernel,
                      {{"scaled", state.scaled.size(), tokens * width},
                       {"squares", state.squares.size(), tokens * width / kColumnsPerSquare}});
}

absl::Status CheckTargets(const char* kernel, const AttentionSpec& spec, const HeadTargets& to,
                          bool head_norms) {
  if (to.rotation.head_dim != spec->cache.head_dim || !CanFuse(to.rotation, head_norms)) {
    return Invalid(kernel, ": it has no form for this rotation of heads of ", spec->cache.head_dim);
  }
  const size_t tokens = spec->tokens, pairs = to.rotation.rotary_dim / 2;
  return CheckBuffers(kernel, {{"positions", to.positions.size(), tokens},
                               {"places", to.places.size(), tokens},
                               {"turns", to.turns.size(), pairs},
                               {"q", to.q.size(), spec->output_elements()},
                               {"cache", to.cache.size(), spec->cache.bytes()}});
}

size_t OutputElements(const LinearSpec& spec) {
  return spec->output_bytes() / BytesOf(spec->output);
}

// With more tokens, a launch for the norm's scales would come between.
bool CanRunBesideAdapters(const GemmPlan& plan, int tokens) {
  return plan.kind == GemmKind::kVector ||
         (plan.kind == GemmKind::kNarrow && tokens <= kOwnNormTokens);
}

// The terms go straight to a residual stream, and otherwise become the epilogue's addend.
absl::Status EnqueueLowRank(const char* kernel, CudaDevice& device, const LinearSpec& spec,
                            std::span<const Bf16> x, LowRankProduct product, Epilogue& epilogue) {
  const LowRankParams& params = product.params;
  product.buffers.x = x;
  RETURN_IF_ERROR(params.Validate());
  RETURN_IF_ERROR(CheckLowRank(params, product.buffers, product.parts));
  if (params.tokens != spec->tokens || params.rows != spec->matrix.rows ||
      params.rows % kTileRows != 0 || product.adds) {
    return Invalid(kernel, ": its adapters' terms are not its own output, in whole tiles");
  }
  if (epilogue.kind == Epilogue::Kind::kResidual) {
    product.buffers.y = {static_cast<Bf16*>(epilogue.y), params.output_elements()};
    product.adds = true;
  } else {
    epilogue.addend = product.buffers.y.data();
  }
  return ToStatus(LaunchLowRank(device.queue(), product), "launch an adapter's product");
}

absl::Status Multiply(const char* kernel, CudaDevice& device, const LinearSpec& spec,
                      std::span<const Bf16> x, const NormInput& norm, const Projection& projection,
                      Epilogue epilogue) {
  const size_t tokens = spec->tokens, rows = spec->matrix.rows;
  RETURN_IF_ERROR(CheckWeights(kernel, projection.weights, spec->matrix));
  RETURN_IF_ERROR(
      CheckBuffers(kernel, {{"x", x.size(), tokens * spec->matrix.columns},
                            {"bias", projection.bias.size(), spec->has_bias ? rows : 0}}));
  if (spec->matrix.columns % kTileColumns != 0) {
    return Invalid(kernel, ": its ", spec->matrix.columns, " columns do not fill tiles of ",
                   kTileColumns);
  }
  epilogue.bias = spec->has_bias ? projection.bias.data() : nullptr;
  unsigned* x_readable_signal = nullptr;
  if (projection.low_rank) {
    LowRankProduct product = *projection.low_rank;
    const TiledMatrix& tiles = CudaMatrix::TilesOf(*projection.weights);
    const Queue& queue = device.queue();
    if (CudaMatrix::OrderOf(*projection.weights) == nullptr &&
        IsGemmInput(x.data(), tiles.columns) &&
        CanRunBesideAdapters(PlanGemm(tiles, spec->tokens, queue.limits), spec->tokens)) {
      product.x_readable_signal = x_readable_signal = queue.signal;
    }
    RETURN_IF_ERROR(EnqueueLowRank(kernel, device, spec, x, product, epilogue));
  }
  return device.Multiply({.matrix = CudaMatrix::TilesOf(*projection.weights),
                          .x = x.data(),
                          .tokens = spec->tokens,
                          .norm = norm,
                          .epilogue = epilogue,
                          .lookahead = projection.lookahead,
                          .column_order = CudaMatrix::OrderOf(*projection.weights),
                          .x_readable_signal = x_readable_signal});
}

absl::Status MultiplyNormed(const char* kernel, CudaDevice& device, const LinearSpec& spec,
                            const NormedProjection& input, const Epilogue& epilogue) {
  RETURN_IF_ERROR(CheckState(kernel, input.state, spec->tokens, spec->matrix.columns));
  return Multiply(kernel, device, spec, input.state.scaled, {input.state.squares.data(), input.eps},
                  input.projection, epilogue);
}

absl::StatusOr<Epilogue> ResidualEpilogue(const char* kernel, size_t tokens, size_t width,
                                          std::span<Bf16> residual,
                                          std::span<const float> next_weight,
                                          const NormState& state) {
  RETURN_IF_ERROR(CheckState(kernel, state, tokens, width));
  RETURN_IF_ERROR(CheckBuffers(kernel, {{"residual", residual.size(), tokens * width}}));
  Epilogue epilogue{Epilogue::Kind::kResidual, residual.data()};
  if (!next_weight.empty()) {
    RETURN_IF_ERROR(CheckBuffers(kernel, {{"next_weight", next_weight.size(), width}}));
    epilogue.next_norm = {next_weight.data(), state.scaled.data(), state.squares.data()};
  }
  return epilogue;
}

}  // namespace

bool CanFuse(const Rotation& rotation, bool head_norms) {
  const int dim = rotation.head_dim;
  if (dim % kTileRows != 0) return false;
  if (!head_norms) return rotation.rotary_dim == dim;
  return dim <= kMaxPreparedDim && rotation.rotary_dim % 4 == 0 && rotation.pairing_dim % 4 == 0 &&
         dim % rotation.pairing_dim == 0;
}

absl::Status PrepareNorm(CudaDevice& device, const RmsNormSpec& spec,
                         std::span<const Bf16> residual, std::span<const float> weight,
                         const NormState& state) {
  constexpr char kKernel[] = "norm preparation";
  const size_t width = spec->columns;
  RETURN_IF_ERROR(CheckState(kKernel, state, spec->rows, width));
  RETURN_IF_ERROR(CheckBuffers(kKernel, {{"residual", residual.size(), spec->output_elements()},
                                         {"weight", weight.size(), width}}));
  return ToStatus(LaunchNormOutput(device.queue(), residual.data(), spec->rows, spec->columns,
                                   {weight.data(), state.scaled.data(), state.squares.data()}),
                  "launch a norm preparation");
}

absl::Status ProjectNormed(CudaDevice& device, const LinearSpec& spec,
                           const NormedProjection& input, std::span<Bf16> y) {
  constexpr char kKernel[] = "normed projection";
  RETURN_IF_ERROR(CheckBuffers(kKernel, {{"y", y.size(), OutputElements(spec)}}));
  return MultiplyNormed(kKernel, device, spec, input, {Epilogue::Kind::kBf16, y.data()});
}

absl::Status ProjectScores(CudaDevice& device, const LinearSpec& spec,
                           const NormedProjection& input, std::span<float> y) {
  constexpr char kKernel[] = "router projection";
  RETURN_IF_ERROR(CheckBuffers(kKernel, {{"y", y.size(), OutputElements(spec)}}));
  return MultiplyNormed(kKernel, device, spec, input, {Epilogue::Kind::kF32, y.data()});
}

absl::Status ProjectGated(CudaDevice& device, const LinearSpec& spec, const NormedProjection& input,
                          std::span<Bf16> y) {
  constexpr char kKernel[] = "gated projection";
  if (spec->matrix.rows % kTileRows != 0) {
    return Invalid(kKernel, ": its ", spec->matrix.rows, " rows do not fill tiles of ", kTileRows);
  }
  RETURN_IF_ERROR(CheckBuffers(kKernel, {{"y", y.size(), OutputElements(spec) / 2}}));
  return MultiplyNormed(kKernel, device, spec, input, {Epilogue::Kind::kGated, y.data()});
}

absl::Status ProjectHeads(CudaDevice& device, const LinearSpec& spec, const NormedProjection& input,
                          const AttentionSpec& attention, const HeadTargets& targets) {
  constexpr char kKernel[] = "head projection";
  const CacheShape& cache = attention->cache;
  if (spec->tokens != attention->tokens ||
      spec->matrix.rows != (attention->query_heads + 2 * cache.kv_heads) * cache.head_dim) {
    return Invalid(kKernel, ": its output is not the attention's heads");
  }
  RETURN_IF_ERROR(CheckTargets(kKernel, attention, targets, /*head_norms=*/false));
  return MultiplyNormed(kKernel, device, spec, input,
                        {.kind = Epilogue::Kind::kQkv,
                         .y = targets.q.data(),
                         .query_heads = attention->query_heads,
                         .cache = CacheView::Of(cache, targets.cache),
                         .positions = targets.positions.data(),
                         .places = targets.places.data(),
                         .turns = targets.turns.data(),
                         .rope_magnitude = targets.rotation.magnitude});
}

absl::Status ProjectResidual(CudaDevice& device, const LinearSpec& spec, std::span<const Bf16> x,
                             const Projection& projection, std::span<Bf16> residual,
                             std::span<const float> next_weight, const NormState& state) {
  constexpr char kKernel[] = "residual projection";
  ASSIGN_OR_RETURN(
      const Epilogue epilogue,
      ResidualEpilogue(kKernel, spec->tokens, spec->matrix.rows, residual, next_weight, state));
  return Multiply(kKernel, device, spec, x, {}, projection, epilogue);
}

absl::Status MixIntoResidual(CudaDevice& device, const RmsNormSpec& norm, std::span<Bf16> residual,
                             std::span<const float> next_weight, const NormState& state,
                             const std::function<absl::Status()>& experts) {
  ASSIGN_OR_RETURN(
      const Epilogue epilogue,
      ResidualEpilogue("fused mixture", norm->rows, norm->columns, residual, next_weight, state));
  return device.FuseExperts({{state.squares.data(), norm->eps}, epilogue}, experts);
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

absl::Status Attend(CudaDevice& device, const AttentionSpec& spec, const HeadTargets& targets,
                    const HeadNorms* norms, std::span<const AttentionRow> rows,
                    std::span<const int32_t> pages, std::span<Bf16> y) {
  constexpr char kKernel[] = "fused attention";
  const size_t row_count = spec->rows, page_entries = spec->page_entries;
  RETURN_IF_ERROR(CheckTargets(kKernel, spec, targets, norms != nullptr));
  RETURN_IF_ERROR(CheckBuffers(kKernel, {{"rows", rows.size(), row_count},
                                         {"pages", pages.size(), page_entries},
                                         {"y", y.size(), spec->output_elements()}}));
  const AttentionBuffers buffers{targets.q, targets.cache, rows, pages, y};
  RETURN_IF_ERROR(CheckAlignment(buffers));
  Attention attention = AttentionOf(*spec, buffers);
  attention.history_readable_early = !spec->chained;
  if (norms != nullptr) {
    const size_t head_dim = spec->cache.head_dim;
    const size_t heads = (norms->gated ? 2 : 1) * spec->query_heads + 2 * spec->cache.kv_heads;
    RETURN_IF_ERROR(
        CheckBuffers(kKernel, {{"qkv", norms->qkv.size(), spec->tokens * heads * head_dim},
                               {"query_weight", norms->query_weight.size(), head_dim},
                               {"key_weight", norms->key_weight.size(), head_dim}}));
    attention.preparation = {.qkv = norms->qkv.data(),
                             .query_weight = norms->query_weight.data(),
                             .key_weight = norms->key_weight.data(),
                             .eps = norms->eps,
                             .positions = targets.positions.data(),
                             .places = targets.places.data(),
                             .turns = targets.turns.data(),
                             .rope_magnitude = targets.rotation.magnitude,
                             .turning_pairs = targets.rotation.rotary_dim / 2,
                             .pair_distance = targets.rotation.pairing_dim / 2,
                             .gated = norms->gated};
  }
  return ToStatus(LaunchAttention(device.queue(), attention), "launch attention");
}

}  // namespace nibble::cuda
