#include "backend/model/mixture.h"

#include "backend/model/config.h"
#include "backend/model/decoder.h"

namespace nibble {

absl::StatusOr<MixtureLayerSpec> ReadMixture(const JsonNode& config, const MixtureOptions& options,
                                             int layer, const FeedForwardLayerSpec& dense) {
  const char* experts_key =
      config["num_local_experts"].present() ? "num_local_experts" : "num_experts";
  ASSIGN_OR_RETURN(const int experts,
                   ReadCount(config[experts_key], options.default_experts, kMaxExperts));
  const JsonNode top_k_node = config[options.top_k_key];
  ASSIGN_OR_RETURN(const int top_k, ReadCount(top_k_node, options.default_top_k, kMaxTopK));
  if (top_k > experts) {
    return top_k_node.Error("(", top_k, ") must not be above ", experts_key, " (", experts, ")");
  }

  const int hidden = dense.norm.weight.size, width = options.width.value_or(dense.width);
  const std::string banks = LayerModule(layer, options.experts);
  ProjectionSpec router =
      MakeProjection(LayerModule(layer, options.router), experts, hidden, options.biases);
  router.weight.role = MatrixSpec::Role::kRouter;
  return MixtureLayerSpec{
      .norm = dense.norm,
      .experts = experts,
      .top_k = top_k,
      .width = width,
      .activation = dense.activation,
      .router = router,
      .renormalize = options.renormalize,
      .gate_up = {banks + ".gate_up_proj",
                  {experts, width, hidden, /*gated=*/true, options.biases}},
      .down = {banks + ".down_proj", {experts, hidden, width, /*gated=*/false, options.biases}},
  };
}

absl::Status ReplaceWithMixture(const JsonNode& config, const MixtureOptions& options, int layer,
                                ModelSpec& model) {
  LayerSpec& spec = model.layers[layer];
  ASSIGN_OR_RETURN(spec.mixture, ReadMixture(config, options, layer, *spec.feed_forward));
  spec.feed_forward.reset();
  return absl::OkStatus();
}

}  // namespace nibble
