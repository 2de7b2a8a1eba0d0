#include "backend/cuda/fused_blocks.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "backend/cuda/fused_scratch.h"
#include "backend/cuda/stacked_projection.h"
#include "backend/runtime/execute.h"
#include "backend/runtime/plain_blocks.h"
#include "kernels/cuda/attention.h"
#include "kernels/cuda/fused.h"
#include "kernels/cuda/routing.h"

namespace nibble {
namespace {

using cuda::CudaDevice;
using cuda::RowOrder;

// How much of a feed-forward block's weights L2 fetches ahead in a decode step: of a dense one
// during attention, and of a mixture's, whichever experts will be chosen, while the routes are
// worked out.
constexpr size_t kDenseLookaheadBytes = 6 << 20, kMixtureLookaheadBytes = 12 << 20;
constexpr int kMaxLookaheadTokens = 256;

// A block that reads the residual stream through a norm, and adds to it. Its last kernel prepares
// the next block's norm, if that block is fused too.
class FusedBlock : public Block {
 public:
  void Follow(FusedBlock& before) {
    before.next_norm_weight_ = norm_weight_;
    before.next_weights_ = FirstWeights();
    norm_is_prepared_ = true;
  }

  absl::Status Run(const Pass& pass) final {
    auto& device = static_cast<CudaDevice&>(pass.device);
    const size_t elements = pass.residual.size();
    const cuda::NormState state{scratch_.scaled.first(elements),
                                scratch_.squares.first(elements / cuda::kColumnsPerSquare)};
    const int width = static_cast<int>(norm_weight_.size());
    ASSIGN_OR_RETURN(const auto norm, RmsNormSpec::Create({pass.tokens, width, eps_}));
    if (!norm_is_prepared_) {
      RETURN_IF_ERROR(PrepareNorm(device, norm, pass.residual, norm_weight_.span(), state));
    }
    return RunFused(
        {device, pass, norm, state, next_norm_weight_.span(), next_weights_, scratch_.terms});
  }

 protected:
  struct Call {
    CudaDevice& device;
    const Pass& pass;
    RmsNormSpec norm;
    cuda::NormState state;
    std::span<const float> next_norm_weight;
    std::span<const std::byte> next_weights;
    const Array<Bf16>& terms;

    cuda::NormedProjection Through(const StackedProjection& projection) const {
      return {state, norm->eps, projection.buffers(pass, terms)};
    }
    absl::Status AddProjected(std::span<const Bf16> x, const StackedProjection& projection) const {
      ASSIGN_OR_RETURN(const LinearSpec spec, projection.SpecFor(pass.tokens));
      cuda::Projection buffers = projection.buffers(pass, terms);
      if (pass.tokens <= kMaxLookaheadTokens)
        buffers.lookahead = cuda::Lookahead::Of(next_weights, kDenseLookaheadBytes);
      return ProjectResidual(device, spec, x, buffers, pass.residual, next_norm_weight, state);
    }
  };

  absl::Status LoadNorm(const NormSpec& norm, const FusedScratch& scratch, Loader& loader) {
    scratch_ = scratch;
    eps_ = norm.eps;
    ASSIGN_OR_RETURN(norm_weight_, loader.LoadVector(norm.weight));
    return absl::OkStatus();
  }
  const FusedScratch& scratch() const { return scratch_; }

  virtual absl::Status RunFused(const Call& call) = 0;
  // What the block before should fetch ahead.
  virtual std::span<const std::byte> FirstWeights() const { return {}; }

 private:
  FusedScratch scratch_;
  float eps_ = 0;
  Array<float> norm_weight_, next_norm_weight_;
  std::span<const std::byte> next_weights_;
  bool norm_is_prepared_ = false;
};

// Null if the layer has no fused form.
using MaybeFused = absl::StatusOr<std::unique_ptr<FusedBlock>>;

class FusedAttention : public FusedBlock {
 public:
  static MaybeFused Make(const LayerSpec& layer, int index, const FusedScratch& scratch,
                         Loader& loader) {
    const AttentionLayerSpec& spec = layer.attention;
    const bool norms = spec.query_norm.has_value();
    if (!IsSimpleAttention(layer) || spec.rotation.rotary_dim != spec.head_dim ||
        spec.head_dim % cuda::kTileRows != 0 ||
        spec.output.weight.columns % cuda::kTileColumns != 0 ||
        norms != spec.key_norm.has_value() ||
        (norms &&
         (spec.query_norm->eps != spec.key_norm->eps || spec.head_dim > cuda::kMaxPreparedDim))) {
      return nullptr;
    }
    const ProjectionStack qkv = {&spec.query, &spec.key, &spec.value};
    ASSIGN_OR_RETURN(const bool stacks, StackedProjection::CanLoad(qkv, loader));
    if (!stacks) return nullptr;

    std::unique_ptr<FusedAttention> block(new FusedAttention(spec, index));
    const RowOrder order{norms ? RowOrder::Kind::kJoined : RowOrder::Kind::kPairedHalves,
                         spec.head_dim};
    RETURN_IF_ERROR(block->LoadNorm(spec.norm, scratch, loader));
    ASSIGN_OR_RETURN(block->qkv_, StackedProjection::Load(qkv, order, loader));
    ASSIGN_OR_RETURN(block->output_, StackedProjection::Load({&spec.output}, {}, loader));
    ASSIGN_OR_RETURN(block->turns_, loader.LoadTurns(spec.rotation));
    if (norms) {
      ASSIGN_OR_RETURN(block->query_weight_, loader.LoadVector(spec.query_norm->weight));
      ASSIGN_OR_RETURN(block->key_weight_, loader.LoadVector(spec.key_norm->weight));
    }
    return block;
  }

 private:
  FusedAttention(AttentionLayerSpec spec, int layer) : spec_(std::move(spec)), layer_(layer) {}

  absl::Status RunFused(const Call& call) override {
    const Pass& pass = call.pass;
    const LayerCache& cache = pass.caches[layer_];
    ASSIGN_OR_RETURN(const LinearSpec projection, qkv_.SpecFor(pass.tokens));
    ASSIGN_OR_RETURN(const auto attention,
                     AttentionSpec::Create({.tokens = pass.tokens,
                                            .rows = pass.rows,
                                            .decode_rows = pass.decode_rows,
                                            .page_entries = static_cast<int>(cache.pages.size()),
                                            .query_heads = spec_.query_heads,
                                            .cache = cache.shape,
                                            .scale = spec_.scale,
                                            .window = spec_.window,
                                            .chained = pass.chained}));
    const cuda::HeadTargets targets{.positions = pass.positions,
                                    .places = cache.places,
                                    .turns = turns_.span(),
                                    .rope_magnitude = spec_.rotation.magnitude,
                                    .q = pass.scratch.query.first(attention->output_elements()),
                                    .cache = cache.data};
    cuda::HeadNorms norms;
    if (spec_.query_norm) {
      const std::span<Bf16> qkv = scratch().qkv.first(projection->output_bytes() / sizeof(Bf16));
      RETURN_IF_ERROR(ProjectNormed(call.device, projection, call.Through(qkv_), qkv));
      norms = {qkv, query_weight_.span(), key_weight_.span(), spec_.query_norm->eps};
    } else {
      RETURN_IF_ERROR(
          ProjectHeads(call.device, projection, call.Through(qkv_), attention, targets));
    }
    const std::span<Bf16> attended = pass.scratch.attended.first(attention->output_elements());
    RETURN_IF_ERROR(Attend(call.device, attention, targets, spec_.query_norm ? &norms : nullptr,
                           cache.rows, cache.pages, attended));
    return call.AddProjected(attended, output_);
  }

  const AttentionLayerSpec spec_;
  const int layer_;
  StackedProjection qkv_, output_;
  Array<uint64_t> turns_;
  Array<float> query_weight_, key_weight_;
};

class FusedFeedForward : public FusedBlock {
 public:
  static MaybeFused Make(const FeedForwardLayerSpec& spec, const FusedScratch& scratch,
                         Loader& loader) {
    const ProjectionStack gate_up = {&spec.gate, &spec.up};
    ASSIGN_OR_RETURN(const bool stacks, StackedProjection::CanLoad(gate_up, loader));
    if (!stacks || spec.activation != Activation::kSilu || spec.width % cuda::kTileColumns != 0) {
      return nullptr;
    }
    auto block = std::make_unique<FusedFeedForward>();
    RETURN_IF_ERROR(block->LoadNorm(spec.norm, scratch, loader));
    ASSIGN_OR_RETURN(block->gate_up_,
                     StackedProjection::Load(gate_up, {RowOrder::Kind::kPairedParts}, loader));
    ASSIGN_OR_RETURN(block->down_, StackedProjection::Load({&spec.down}, {}, loader));
    return block;
  }

 private:
  absl::Status RunFused(const Call& call) override {
    ASSIGN_OR_RETURN(const LinearSpec spec, gate_up_.SpecFor(call.pass.tokens));
    const std::span<Bf16> gated =
        call.pass.scratch.gate.first(spec->output_bytes() / sizeof(Bf16) / 2);
    RETURN_IF_ERROR(ProjectGated(call.device, spec, call.Through(gate_up_), gated));
    return call.AddProjected(gated, down_);
  }

  std::span<const std::byte> FirstWeights() const override {
    const cuda::TiledMatrix& tiles = cuda::CudaMatrix::TilesOf(gate_up_.matrix());
    return {tiles.data, tiles.bytes()};
  }

  StackedProjection gate_up_, down_;
};

class FusedMixture : public FusedBlock {
 public:
  static MaybeFused Make(const MixtureLayerSpec& spec, const FusedScratch& scratch,
                         Loader& loader) {
    auto block = std::make_unique<FusedMixture>();
    block->renormalize_ = spec.renormalize;
    const ProjectionSpec router{spec.router};
    RETURN_IF_ERROR(block->LoadNorm(spec.norm, scratch, loader));
    ASSIGN_OR_RETURN(block->router_, StackedProjection::Load({&router}, {}, loader));
    ASSIGN_OR_RETURN(block->experts_, loader.LoadExperts(spec));
    return block;
  }

 private:
  absl::Status RunFused(const Call& call) override {
    const Scratch& scratch = call.pass.scratch;
    const Routes routes = experts_->RoutesOf(call.pass.tokens);
    ASSIGN_OR_RETURN(const LinearSpec spec, router_.SpecFor(routes.tokens, FloatType::kF32));
    const std::span<float> scores = scratch.scores.first(spec->output_bytes() / sizeof(float));
    cuda::NormedProjection router = call.Through(router_);
    if (routes.tokens <= kMaxLookaheadTokens && routes.assignments() >= 2 * routes.experts) {
      const auto& bank = static_cast<const cuda::CudaBank&>(*experts_->gate_up);
      router.projection.lookahead =
          cuda::Lookahead::Of(bank.sets.front().memory.span(), kMixtureLookaheadBytes);
    }
    RETURN_IF_ERROR(ProjectScores(call.device, spec, router, scores));
    const cuda::FewTokenMixture mixture{{routes, renormalize_},
                                        experts_->activation,
                                        experts_->gate_up.get(),
                                        experts_->down.get()};
    if (mixture.CanRun(call.device.queue().limits)) {
      const size_t gated = routes.assignments() * mixture.gate_up->shape().rows;
      return MixFewIntoResidual(
          call.device, call.norm, call.pass.residual, call.next_norm_weight, call.state, mixture,
          scores, scratch.selected.first(routes.assignments()), scratch.gated.first(gated));
    }
    ASSIGN_OR_RETURN(const RouterSpec choice, RouterSpec::Create(mixture.router));
    const RouterBuffers buffers{scores, /*scales=*/{}, scratch.selected.first(routes.assignments()),
                                scratch.routing.first(routes.assignments())};
    const bool sorts = experts_->grouped(routes.tokens) && cuda::CanRouteAndSort(*choice);
    RETURN_IF_ERROR(sorts ? RouteAndSort(call.device, choice, buffers,
                                         experts_->SortBuffers(scratch, routes.tokens))
                          : call.device.Execute(choice, buffers));
    const auto run = sorts ? &ExpertBanks::RunSorted : &ExpertBanks::Run;
    return MixIntoResidual(
        call.device, call.norm, call.pass.residual, call.next_norm_weight, call.state, [&] {
          return ((*experts_).*run)(call.device, scratch, call.state.scaled, call.pass.residual);
        });
  }

  bool renormalize_ = true;
  StackedProjection router_;
  std::shared_ptr<const ExpertBanks> experts_;
};

MaybeFused MakeAfterAttention(const LayerSpec& layer, const FusedScratch& scratch, Loader& loader) {
  if (IsSimpleMixture(layer)) return FusedMixture::Make(*layer.mixture, scratch, loader);
  if (IsSimpleFeedForward(layer))
    return FusedFeedForward::Make(layer.feed_forward, scratch, loader);
  return nullptr;
}

}  // namespace

absl::StatusOr<Blocks> BuildFusedLayers(const ModelSpec& spec, Loader& loader,
                                        const Limits& limits) {
  if (spec.hidden_size % cuda::kTileColumns != 0) return BuildPlainLayers(spec, loader, limits);
  FusedScratch scratch;
  Allocator allocate{&loader.device()};
  RETURN_IF_ERROR(scratch.Allocate(allocate, spec, limits));
  Blocks blocks;
  FusedBlock* before = nullptr;
  const auto add = [&](std::unique_ptr<FusedBlock> fused, const auto& make_plain) -> absl::Status {
    if (fused != nullptr && before != nullptr) fused->Follow(*before);
    before = fused.get();
    blocks.push_back(std::move(fused));
    if (blocks.back() == nullptr) {
      ASSIGN_OR_RETURN(blocks.back(), make_plain());
    }
    return absl::OkStatus();
  };
  for (int index = 0; index < spec.layers.size(); ++index) {
    const LayerSpec& layer = spec.layers[index];
    ASSIGN_OR_RETURN(auto attention, FusedAttention::Make(layer, index, scratch, loader));
    RETURN_IF_ERROR(
        add(std::move(attention), [&] { return MakeAttentionBlock(spec, index, loader); }));
    ASSIGN_OR_RETURN(auto rest, MakeAfterAttention(layer, scratch, loader));
    RETURN_IF_ERROR(
        add(std::move(rest), [&] { return MakeFeedForwardBlock(spec, index, loader, limits); }));
  }
  return blocks;
}

}  // namespace nibble
