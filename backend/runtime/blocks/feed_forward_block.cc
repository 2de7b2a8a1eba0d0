// All of a layer that follows attention. Each branch reads the residual stream, and returns its
// result in the scratch.
#include <optional>
#include <vector>

#include "backend/runtime/blocks/block_parts.h"
#include "backend/runtime/blocks/plain_blocks.h"

namespace nibble {
namespace {

struct DenseBranch {
  absl::Status Load(const FeedForwardLayerSpec& spec, Loader& loader) {
    activation = spec.activation;
    input_is_given = spec.input_is_given;
    ASSIGN_OR_RETURN(norm, Norm::Load(spec.norm, loader));
    ASSIGN_OR_RETURN(gate, Projection::Load(spec.gate, loader));
    ASSIGN_OR_RETURN(up, Projection::Load(spec.up, loader));
    ASSIGN_OR_RETURN(down, Projection::Load(spec.down, loader));
    if (spec.output_gate) {
      ASSIGN_OR_RETURN(output_gate, Projection::Load(*spec.output_gate, loader));
    }
    ASSIGN_OR_RETURN(post_norm, LoadNorm(spec.post_norm, loader));
    return absl::OkStatus();
  }

  absl::StatusOr<std::span<Bf16>> Run(const Pass& pass) const {
    Device& device = pass.device;
    const std::span<Bf16> hidden = pass.scratch.hidden.first(pass.residual.size());
    const std::span<Bf16> gates = Take(pass.scratch.gate, pass.tokens, gate.rows());
    const std::span<Bf16> ups = pass.scratch.up.first(gates.size());

    ASSIGN_OR_RETURN(const auto input, BlockInput(pass, norm, input_is_given));
    RETURN_IF_ERROR(gate.Run(pass, input, gates));
    RETURN_IF_ERROR(up.Run(pass, input, ups));
    RETURN_IF_ERROR(Execute(device, GatedActivationParams{pass.tokens, gate.rows(), activation},
                            GatedActivationBuffers{gates, ups, gates}));
    const std::span<Bf16> factors = ups.first(pass.tokens);
    if (output_gate) RETURN_IF_ERROR(output_gate->Run(pass, input, factors));
    RETURN_IF_ERROR(down.Run(pass, gates, hidden));
    if (output_gate) RETURN_IF_ERROR(GateTokens(pass, factors, hidden));
    RETURN_IF_ERROR(Normalize(device, post_norm, hidden));
    return hidden;
  }

  Activation activation = Activation::kSilu;
  bool input_is_given = false;
  Norm norm;
  Projection gate, up, down;
  std::optional<Projection> output_gate;
  std::optional<Norm> post_norm;
};

// The MoE branch uses its own scratch, so the dense branch's result survives it.
struct MixtureBranch {
  absl::Status Load(const MixtureLayerSpec& spec, Loader& loader) {
    renormalize = spec.renormalize;
    ASSIGN_OR_RETURN(norm, Norm::Load(spec.norm, loader));
    ASSIGN_OR_RETURN(router_norm, LoadNorm(spec.router_norm, loader));
    ASSIGN_OR_RETURN(router, Projection::Load(spec.router, loader));
    if (spec.expert_scales) {
      ASSIGN_OR_RETURN(scales, loader.LoadVector(*spec.expert_scales));
    }
    ASSIGN_OR_RETURN(experts, loader.LoadExperts(spec));
    ASSIGN_OR_RETURN(post_norm, LoadNorm(spec.post_norm, loader));
    return absl::OkStatus();
  }

  absl::StatusOr<std::span<Bf16>> Run(const Pass& pass) const {
    Device& device = pass.device;
    const Scratch& scratch = pass.scratch;
    const Routes routes = experts->RoutesOf(pass.tokens);
    const std::span<Bf16> mixed = scratch.mixed.first(pass.residual.size());
    const std::span<float> scores = Take(scratch.scores, pass.tokens, routes.experts);

    RETURN_IF_ERROR((router_norm ? *router_norm : norm).Run(device, pass.residual, mixed));
    RETURN_IF_ERROR(router.Run(device, mixed, scores));
    RETURN_IF_ERROR(
        Execute(device, RouterParams{routes, renormalize, /*scaled=*/scales.size() > 0},
                RouterBuffers{scores, scales.span(), scratch.selected.first(routes.assignments()),
                              scratch.routing.first(routes.assignments())}));
    if (router_norm) RETURN_IF_ERROR(norm.Run(device, pass.residual, mixed));
    RETURN_IF_ERROR(experts->Run(device, scratch, mixed, mixed));
    RETURN_IF_ERROR(Normalize(device, post_norm, mixed));
    return mixed;
  }

  bool renormalize = true;
  Norm norm;
  std::optional<Norm> router_norm, post_norm;
  Projection router;
  Array<float> scales;
  std::shared_ptr<const ExpertBanks> experts;
};

struct InputBranch {
  absl::Status Load(const ModelSpec& model, int index, Loader& loader) {
    const LayerInputSpec& spec = *model.layers[index].input;
    layers = static_cast<int>(model.layers.size());
    activation = spec.activation;
    ASSIGN_OR_RETURN(gate, Projection::Load(spec.gate, loader));
    ASSIGN_OR_RETURN(output, Projection::Load(spec.output, loader));
    ASSIGN_OR_RETURN(post_norm, Norm::Load(spec.post_norm, loader));
    ASSIGN_OR_RETURN(own_rows, loader.LoadEveryNth(index, layers));
    return absl::OkStatus();
  }

  absl::StatusOr<std::span<Bf16>> Run(const Pass& pass) const {
    Device& device = pass.device;
    const int size = gate.rows();
    const std::span<Bf16> hidden = pass.scratch.hidden.first(pass.residual.size());
    const std::span<Bf16> gates = Take(pass.scratch.gate, pass.tokens, size);
    const std::span<Bf16> inputs = pass.scratch.up.first(gates.size());
    const std::span<Bf16> all_inputs = Take(pass.scratch.layer_inputs, pass.tokens * layers, size);

    RETURN_IF_ERROR(Execute(device, GatherParams{pass.tokens * layers, pass.tokens, size},
                            GatherBuffers{all_inputs, own_rows.first(pass.tokens), inputs}));
    RETURN_IF_ERROR(gate.Run(pass, pass.residual, gates));
    RETURN_IF_ERROR(Execute(device, GatedActivationParams{pass.tokens, size, activation},
                            GatedActivationBuffers{gates, inputs, gates}));
    RETURN_IF_ERROR(output.Run(pass, gates, hidden));
    RETURN_IF_ERROR(post_norm.Run(device, hidden, hidden));
    return hidden;
  }

  int layers = 0;
  Activation activation = Activation::kGeluTanh;
  Projection gate, output;
  Norm post_norm;
  Array<int32_t> own_rows;  // For each token, this layer's row of Scratch::layer_inputs.
};

struct FeedForwardBlock final : Block {
  absl::Status Run(const Pass& pass) override {
    ASSIGN_OR_RETURN(std::span<Bf16> branch, dense ? dense->Run(pass) : mixture->Run(pass));
    if (dense && mixture) {
      ASSIGN_OR_RETURN(const std::span<Bf16> mixed, mixture->Run(pass));
      RETURN_IF_ERROR(Add(pass, mixed, branch));
      RETURN_IF_ERROR(Normalize(pass.device, joint_norm, branch));
    }
    if (input) {
      RETURN_IF_ERROR(Add(pass, branch, pass.residual, residual_scale));
      ASSIGN_OR_RETURN(branch, input->Run(pass));
    }
    return Add(pass, branch, pass.residual, residual_scale, output_scale);
  }

  std::optional<DenseBranch> dense;
  std::optional<MixtureBranch> mixture;
  std::optional<Norm> joint_norm;
  std::optional<InputBranch> input;
  float residual_scale = 1, output_scale = 1;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Block>> MakeFeedForwardBlock(const ModelSpec& spec, int index,
                                                            Loader& loader) {
  const LayerSpec& layer = spec.layers[index];
  auto block = std::make_unique<FeedForwardBlock>();
  if (layer.feed_forward) {
    RETURN_IF_ERROR(block->dense.emplace().Load(*layer.feed_forward, loader));
  }
  if (layer.mixture) RETURN_IF_ERROR(block->mixture.emplace().Load(*layer.mixture, loader));
  ASSIGN_OR_RETURN(block->joint_norm, LoadNorm(layer.joint_norm, loader));
  if (layer.input) {
    RETURN_IF_ERROR(block->input.emplace().Load(spec, index, loader));
  }
  block->residual_scale = layer.residual_scale;
  if (layer.output_scale) {
    ASSIGN_OR_RETURN(const std::vector<float> scale, loader.weights().Vector(*layer.output_scale));
    block->output_scale = scale[0];
  }
  return block;
}

}  // namespace nibble
