// The fused forms of what follows attention: a dense network, a mixture, or both.
#include <optional>
#include <vector>

#include "backend/cuda/fused_block.h"
#include "backend/runtime/blocks/block_parts.h"
#include "kernels/cuda/moe/routing.h"

namespace nibble {
namespace {

// Its one row is too few for a fused product with adapters, so with those it takes the plain form.
class OutputGate {
 public:
  absl::Status Load(const FeedForwardLayerSpec& spec, Loader& loader) {
    if (loader.IsAdapted(spec.output_gate->weight)) {
      ASSIGN_OR_RETURN(plain_norm_, Norm::Load(spec.norm, loader));
      ASSIGN_OR_RETURN(plain_, Projection::Load(*spec.output_gate, loader));
    } else {
      ASSIGN_OR_RETURN(fused_, StackedProjection::Load({&*spec.output_gate}, {}, loader));
    }
    return absl::OkStatus();
  }

  absl::Status Run(const FusedBlock::Call& call, std::span<Bf16> y) const {
    const Pass& pass = call.pass;
    const std::span<Bf16> gates = pass.scratch.up.first(pass.tokens);
    if (plain_norm_) {
      const std::span<Bf16> hidden = pass.scratch.hidden.first(pass.residual.size());
      RETURN_IF_ERROR(plain_norm_->Run(call.device, pass.residual, hidden));
      RETURN_IF_ERROR(plain_.Run(pass, hidden, gates));
    } else {
      ASSIGN_OR_RETURN(const LinearSpec spec, fused_.SpecFor(pass.tokens));
      RETURN_IF_ERROR(ProjectNormed(call.device, spec, call.Through(fused_), gates));
    }
    return GateTokens(pass, gates, y);
  }

 private:
  StackedProjection fused_;
  std::optional<Norm> plain_norm_;
  Projection plain_;
};

class DenseNetwork {
 public:
  static absl::StatusOr<bool> CanLoad(const FeedForwardLayerSpec& spec, const Loader& loader) {
    if (spec.width % cuda::kTileColumns != 0) return false;
    if (spec.output_gate && spec.down.bias) return false;  // The factor goes before `down`.
    return StackedProjection::CanLoad({&spec.gate, &spec.up}, {cuda::RowOrder::Kind::kPairedParts},
                                      loader);
  }

  absl::Status Load(const FeedForwardLayerSpec& spec, Loader& loader) {
    activation_ = spec.activation;
    // Biases and adapters' factors stay in the stored order.
    const bool hands_over =
        !spec.gate.bias && !spec.up.bias && !loader.IsAdapted(spec.gate.weight) &&
        !loader.IsAdapted(spec.up.weight) && !loader.IsAdapted(spec.down.weight);
    ASSIGN_OR_RETURN(const MatrixSource down, loader.weights().Matrix(spec.down.weight));
    RETURN_IF_ERROR(InContext(spec.down.weight.name, down.Validate()));
    const std::vector<int32_t> order = hands_over ? down.ColumnOrder() : std::vector<int32_t>();
    ASSIGN_OR_RETURN(
        gate_up_, StackedProjection::Load({&spec.gate, &spec.up},
                                          {cuda::RowOrder::Kind::kPairedParts}, loader, {order}));
    ASSIGN_OR_RETURN(
        down_, StackedProjection::Load({&spec.down}, {}, loader, {.input_is_ordered = hands_over}));
    if (spec.output_gate) RETURN_IF_ERROR(output_gate_.emplace().Load(spec, loader));
    return absl::OkStatus();
  }

  absl::Status Run(const FusedBlock::Call& call) const {
    const Pass& pass = call.pass;
    ASSIGN_OR_RETURN(const LinearSpec spec, gate_up_.SpecFor(pass.tokens));
    const std::span<Bf16> gated = Take(pass.scratch.gate, pass.tokens, spec->matrix.rows / 2);
    RETURN_IF_ERROR(ProjectGated(call.device, spec, call.Through(gate_up_), gated, activation_));
    if (output_gate_) RETURN_IF_ERROR(output_gate_->Run(call, gated));
    return call.AddProjected(gated, down_);
  }

  std::span<const std::byte> FirstWeights() const {
    const cuda::TiledMatrix& tiles = cuda::CudaMatrix::TilesOf(gate_up_.matrix());
    return {tiles.data, tiles.bytes()};
  }

 private:
  StackedProjection gate_up_, down_;
  Activation activation_ = Activation::kSilu;
  std::optional<OutputGate> output_gate_;
};

FusedBlock::Ending EndingOf(const LayerSpec& layer) {
  FusedBlock::Ending ending{{}, layer.joint_norm, layer.residual_scale, layer.output_scale};
  if (layer.feed_forward) ending.branch_norms.push_back(layer.feed_forward->post_norm);
  if (layer.mixture) ending.branch_norms.push_back(layer.mixture->post_norm);
  return ending;
}

class FusedFeedForward : public FusedBlock {
 public:
  static MaybeFused Make(const LayerSpec& layer, const FusedScratch& scratch, Loader& loader) {
    const FeedForwardLayerSpec& spec = *layer.feed_forward;
    auto block = std::make_unique<FusedFeedForward>();
    RETURN_IF_ERROR(
        block->LoadEnds({&spec.norm, 1}, EndingOf(layer), scratch, loader, spec.input_is_given));
    RETURN_IF_ERROR(block->network_.Load(spec, loader));
    return block;
  }

 private:
  absl::Status RunFused(const Call& call) override { return network_.Run(call); }
  std::span<const std::byte> FirstWeights() const override { return network_.FirstWeights(); }

  DenseNetwork network_;
};

class FusedMixture : public FusedBlock {
 public:
  static MaybeFused Make(const LayerSpec& layer, const FusedScratch& scratch, Loader& loader) {
    const MixtureLayerSpec& spec = *layer.mixture;
    auto block = std::make_unique<FusedMixture>();
    if (layer.feed_forward) {
      RETURN_IF_ERROR(block->shared_.emplace().Load(*layer.feed_forward, loader));
    }
    block->renormalize_ = spec.renormalize;
    const ProjectionSpec router{spec.router};
    const std::vector<NormSpec> norms = FusedScratch::FeedForwardNorms(layer);
    block->router_norm_ = static_cast<int>(norms.size()) - 1;
    block->experts_norm_ = block->router_norm_ - spec.router_norm.has_value();
    RETURN_IF_ERROR(block->LoadEnds(norms, EndingOf(layer), scratch, loader));
    if (spec.expert_scales) {
      ASSIGN_OR_RETURN(block->scales_, loader.LoadVector(*spec.expert_scales));
    }
    ASSIGN_OR_RETURN(block->router_, StackedProjection::Load({&router}, {}, loader));
    ASSIGN_OR_RETURN(block->experts_, loader.LoadExperts(spec));
    return block;
  }

 private:
  absl::Status RunFused(const Call& call) override {
    if (shared_) {
      // The experts still need this block's norm.
      Call first = call;
      first.next_norm_weight = {};
      first.next_weights = {};
      RETURN_IF_ERROR(shared_->Run(first));
    }
    const Scratch& scratch = call.pass.scratch;
    const Routes routes = experts_->RoutesOf(call.pass.tokens);
    ASSIGN_OR_RETURN(const LinearSpec spec, router_.SpecFor(routes.tokens, FloatType::kF32));
    const std::span<float> scores = scratch.scores.first(spec->output_bytes() / sizeof(float));
    cuda::NormedProjection router = call.Through(router_, router_norm_);
    if (routes.tokens <= kMaxLookaheadTokens && routes.assignments() >= routes.experts) {
      const auto& bank = static_cast<const cuda::CudaBank&>(*experts_->gate_up);
      router.projection.lookahead =
          cuda::Lookahead::Of(bank.sets.front().memory.span(), kMixtureLookaheadBytes);
    }
    RETURN_IF_ERROR(ProjectScores(call.device, spec, router, scores));
    const cuda::FewTokenMixture mixture{{routes, renormalize_, /*scaled=*/scales_.size() > 0},
                                        experts_->activation,
                                        experts_->gate_up.get(),
                                        experts_->down.get(),
                                        scales_.data()};
    const cuda::MixtureDetour detour{call.inputs[experts_norm_], call.branches[shared_ ? 1 : 0]};
    if (mixture.CanRun(call.device.queue().limits)) {
      const size_t gated = routes.assignments() * mixture.gate_up->shape().rows;
      return MixFewIntoResidual(
          call.device, call.norm, call.pass.residual, call.next_norm_weight, call.state, mixture,
          scores, scratch.selected.first(routes.assignments()), scratch.gated.first(gated), detour);
    }
    ASSIGN_OR_RETURN(const RouterSpec choice, RouterSpec::Create(mixture.router));
    const RouterBuffers buffers{scores, scales_.span(),
                                scratch.selected.first(routes.assignments()),
                                scratch.routing.first(routes.assignments())};
    const bool grouped = experts_->grouped(routes.tokens);
    const ExpertSortBuffers sort = experts_->SortBuffers(scratch, routes.tokens);
    if (grouped && cuda::CanRouteAndSort(*choice)) {
      RETURN_IF_ERROR(RouteAndSort(call.device, choice, buffers, sort));
    } else {
      RETURN_IF_ERROR(call.device.Execute(choice, buffers));
      if (grouped) RETURN_IF_ERROR(Execute(call.device, ExpertSortParams{routes}, sort));
    }
    const std::span<const Bf16> x = detour.given.empty() ? call.state.scaled : detour.given;
    return MixIntoResidual(call.device, call.norm, call.pass.residual, call.next_norm_weight,
                           call.state, experts_->Operations(scratch, x, call.pass.residual),
                           detour);
  }

  std::optional<DenseNetwork> shared_;
  bool renormalize_ = true;
  int experts_norm_ = 0, router_norm_ = 0;  // Their indices among the block's norms.
  Array<float> scales_;
  StackedProjection router_;
  std::shared_ptr<const ExpertBanks> experts_;
};

}  // namespace

MaybeFused MakeFusedFeedForward(const LayerSpec& layer, const FusedScratch& scratch,
                                Loader& loader) {
  if (!FusedBlock::Fits(FusedScratch::FeedForwardNorms(layer), EndingOf(layer))) return nullptr;
  if (layer.feed_forward) {
    ASSIGN_OR_RETURN(const bool loads, DenseNetwork::CanLoad(*layer.feed_forward, loader));
    if (!loads) return nullptr;
  }
  return layer.mixture ? FusedMixture::Make(layer, scratch, loader)
                       : FusedFeedForward::Make(layer, scratch, loader);
}

}  // namespace nibble
