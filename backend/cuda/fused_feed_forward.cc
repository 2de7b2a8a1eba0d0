// The fused forms of what follows attention: a dense network, a mixture, or both.
#include <optional>
#include <vector>

#include "backend/cuda/dense_network.h"

namespace nibble {
namespace {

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

// Whether the layer's MLP can be one more expert of its banks, which saves four launches.
absl::StatusOr<bool> CanJoinBanks(const LayerSpec& layer, const Loader& loader) {
  if (!layer.feed_forward || !layer.feed_forward->output_gate) return false;
  const FeedForwardLayerSpec& mlp = *layer.feed_forward;
  const MixtureLayerSpec& mixture = *layer.mixture;
  if (mlp.width != mixture.width || mlp.activation != mixture.activation || mixture.expert_scales ||
      mixture.down.shape.biased || mixture.experts == kMaxExperts || mixture.top_k == kMaxTopK ||
      EndingOf(layer).needs_join() || FeedForwardNorms(layer).size() > 1) {
    return false;
  }
  for (const ProjectionSpec* part : {&mlp.gate, &mlp.up, &mlp.down, &*mlp.output_gate}) {
    if (part->bias || loader.IsAdapted(part->weight)) return false;
  }
  ASSIGN_OR_RETURN(const BankSource gate_up, loader.weights().Bank(mixture.gate_up));
  ASSIGN_OR_RETURN(const BankSource down, loader.weights().Bank(mixture.down));
  for (const auto& [part, experts] : {std::pair{&mlp.gate, &gate_up.experts},
                                      {&mlp.up, &gate_up.up},
                                      {&mlp.down, &down.experts}}) {
    ASSIGN_OR_RETURN(const MatrixSource source, loader.weights().Matrix(part->weight));
    RETURN_IF_ERROR(InContext(part->weight.name, source.Validate()));
    if (!cuda::DecodeAlike(source, experts->front()) || !source.ColumnOrder().empty()) return false;
  }
  return StackedProjection::CanLoad({&mixture.router, &*mlp.output_gate}, {}, loader);
}

class FusedMixture : public FusedBlock {
 public:
  static MaybeFused Make(const LayerSpec& layer, const FusedScratch& scratch, Loader& loader) {
    const MixtureLayerSpec& spec = *layer.mixture;
    auto block = std::make_unique<FusedMixture>();
    ProjectionStack scored = {&spec.router};
    ASSIGN_OR_RETURN(const bool joins_banks, CanJoinBanks(layer, loader));
    if (joins_banks) {
      scored.push_back(&*layer.feed_forward->output_gate);
    } else if (layer.feed_forward) {
      RETURN_IF_ERROR(block->shared_.emplace().Load(*layer.feed_forward, loader));
    }
    block->choice_ = {{{0, spec.experts, spec.top_k},
                       spec.renormalize,
                       /*scaled=*/spec.expert_scales.has_value()},
                      joins_banks};
    const std::vector<NormSpec> norms = FeedForwardNorms(layer);
    block->router_norm_ = static_cast<int>(norms.size()) - 1;
    block->experts_norm_ = block->router_norm_ - spec.router_norm.has_value();
    RETURN_IF_ERROR(block->LoadEnds(norms, EndingOf(layer), scratch, loader));
    if (spec.expert_scales) {
      ASSIGN_OR_RETURN(block->scales_, loader.LoadVector(*spec.expert_scales));
    }
    ASSIGN_OR_RETURN(block->router_, StackedProjection::Load(scored, {}, loader));
    ASSIGN_OR_RETURN(block->experts_,
                     loader.LoadExperts(spec, joins_banks ? &*layer.feed_forward : nullptr));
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
    cuda::FewTokenMixture mixture{choice_, experts_->activation, experts_->gate_up.get(),
                                  experts_->down.get(), scales_.data()};
    mixture.router.routes.tokens = routes.tokens;
    const cuda::MixtureDetour detour{call.inputs[experts_norm_], call.branches[shared_ ? 1 : 0]};
    if (mixture.CanRun(call.device.queue().limits)) {
      const size_t gated = routes.assignments() * mixture.gate_up->shape().rows;
      return MixFewIntoResidual(
          call.device, call.norm, call.pass.residual, call.next_norm_weight, call.state, mixture,
          scores, scratch.selected.first(routes.assignments()), scratch.gated.first(gated), detour);
    }
    const RouterBuffers buffers{scores, scales_.span(),
                                scratch.selected.first(routes.assignments()),
                                scratch.routing.first(routes.assignments())};
    const ExpertSortBuffers sort = experts_->SortBuffers(scratch, routes.tokens);
    RETURN_IF_ERROR(Route(call.device, mixture.router, buffers,
                          experts_->grouped(routes.tokens) ? &sort : nullptr));
    const std::span<const Bf16> x = detour.given.empty() ? call.state.scaled : detour.given;
    return MixIntoResidual(call.device, call.norm, call.pass.residual, call.next_norm_weight,
                           call.state, experts_->Operations(scratch, x, call.pass.residual),
                           detour);
  }

  std::optional<DenseNetwork> shared_;      // The MLP, unless it is in the banks.
  cuda::Router choice_;                     // Its number of tokens is not set.
  int experts_norm_ = 0, router_norm_ = 0;  // Their indices among the block's norms.
  Array<float> scales_;
  StackedProjection router_;
  std::shared_ptr<const ExpertBanks> experts_;
};

}  // namespace

MaybeFused MakeFusedFeedForward(const LayerSpec& layer, const FusedScratch& scratch,
                                Loader& loader) {
  if (!FusedBlock::Fits(FeedForwardNorms(layer), EndingOf(layer))) return nullptr;
  if (layer.feed_forward) {
    ASSIGN_OR_RETURN(const bool loads, DenseNetwork::CanLoad(*layer.feed_forward, loader));
    if (!loads) return nullptr;
  }
  return layer.mixture ? FusedMixture::Make(layer, scratch, loader)
                       : FusedFeedForward::Make(layer, scratch, loader);
}

}  // namespace nibble
