// The text decoder of Muse Glimmer.
#include <vector>

#include "backend/model/config.h"
#include "backend/model/families.h"

namespace nibble {
namespace {

// Unless the config lists the layers, every fourth from the end is full and has no RoPE.
absl::Status SetWindowsAndRotations(const JsonNode& config, ModelSpec& model) {
  const JsonNode list = config["layer_rope_theta"];
  ASSIGN_OR_RETURN(const std::vector<JsonNode> thetas, list.Items());
  const auto layers = static_cast<int>(model.layers.size());
  if (list.present() && thetas.size() != layers) {
    return list.Error("has ", thetas.size(), " entries, but num_hidden_layers is ", layers);
  }
  for (int index = 0; index < layers; ++index) {
    AttentionLayerSpec& attention = model.layers[index].attention();
    const bool is_fourth = (layers - 1 - index) % 4 == 0;
    if (is_fourth && !config["layer_types"].present()) attention.window = 0;

    Rotation& rotation = attention.rotation;
    const JsonNode node = list.present() ? thetas[index] : JsonNode();
    ASSIGN_OR_RETURN(const double theta, node.GetOr(is_fourth ? 0 : rotation.theta));
    if (theta == 0) {
      rotation.scaling = {.kind = RopeScaling::Kind::kStill};
      rotation.magnitude = 1;
    } else if (theta != rotation.theta) {
      // transformers documents such an entry as the layer's theta, but does not apply it.
      return node.Error("is ", theta, ", but only 0 and rope_theta (", rotation.theta,
                        ") are supported");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ModelSpec> ReadMuseGlimmer(const JsonNode& config) {
  DecoderOptions options{
      .default_vocabulary_size = 202048,
      .default_width = 19968,
      .default_max_positions = 131072,
      .default_layers = 52,
      .default_hidden = 6656,
      .default_kv_heads = 2,
      .default_head_dim = 128,
      .default_window = 2048,
      .default_eps = 1e-5,
      .activation_key = "hidden_activation",
      .query_key_norms = true,
      .windows = true,
  };
  RETURN_IF_ERROR(ReadAttentionBias(config, options));
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, options));
  RETURN_IF_ERROR(SetWindowsAndRotations(config, model));
  model.embedding_norm_eps = model.final_norm.eps;
  ASSIGN_OR_RETURN(model.final_norm.weight.factor,
                   ReadScale(config["output_multiplier"], 0.19611613513818404));
  ASSIGN_OR_RETURN(model.logit_cap, ReadScale(config["final_logit_softcapping"], 20));

  ASSIGN_OR_RETURN(const float query_scale, ReadScale(config["qk_scale_factor"], 3.87));
  ASSIGN_OR_RETURN(const float post_eps, ReadEps(config["post_norm_eps"], 1e-8));
  for (int index = 0; index < std::ssize(model.layers); ++index) {
    AddGemmaNorms(model, index);
    AttentionLayerSpec& attention = model.layers[index].attention();
    FeedForwardLayerSpec& mlp = *model.layers[index].feed_forward;
    attention.post_norm->eps = mlp.post_norm->eps = post_eps;
    for (NormSpec* norm : {&attention.norm, &*attention.post_norm, &mlp.norm, &*mlp.post_norm}) {
      norm->weight.offset = 1;
    }
    attention.query_norm->weight.constant = query_scale;
    attention.key_norm->weight.constant = 1;
    attention.gate = MakeProjection(LayerModule(index, "self_attn.gate_proj"),
                                    attention.query.weight.rows, model.hidden_size);
  }
  return model;
}

}  // namespace nibble
