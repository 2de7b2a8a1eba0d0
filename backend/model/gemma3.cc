// Gemma 3, and what Gemma 4 takes over from it.
#include <cmath>

#include "backend/model/config.h"
#include "backend/model/families.h"

namespace nibble {

DecoderOptions GemmaOptions() {
  return {
      .default_width = 9216,
      .default_max_positions = 131072,
      .default_hidden = 2304,
      .default_heads = 8,
      .default_kv_heads = 4,
      .default_head_dim = 256,
      .default_tied = true,
      .default_rope = {.theta = 1e6, .sliding_theta = 1e4},
      .activation_key = "hidden_activation",
      .default_activation = "gelu_pytorch_tanh",
      .query_key_norms = true,
      .windows = true,
      .full_layer_period = 6,
  };
}

NormSpec GemmaNorm(const ModelSpec& model, int layer, const std::string& module) {
  NormSpec norm = MakeNorm(LayerModule(layer, module), model.hidden_size, model.final_norm.eps);
  if (module.starts_with("post_")) norm.weight.role = VectorSpec::Role::kPostNormWeight;
  return norm;
}

void AddGemmaNorms(ModelSpec& model, int index) {
  LayerSpec& layer = model.layers[index];
  layer.attention().post_norm = GemmaNorm(model, index, "post_attention_layernorm");
  layer.feed_forward->norm = GemmaNorm(model, index, "pre_feedforward_layernorm");
  layer.feed_forward->post_norm = GemmaNorm(model, index, "post_feedforward_layernorm");
}

absl::StatusOr<ModelSpec> ReadGemmaDecoder(const JsonNode& config, DecoderOptions options) {
  // Gemma 4's value "vision" means that only image tokens attend bidirectionally, so text is still
  // causal.
  const JsonNode direction = config["use_bidirectional_attention"];
  ASSIGN_OR_RETURN(const bool sees_ahead, direction.is_string()
                                              ? *direction.Get<std::string>() != "vision"
                                              : direction.GetOr(false));
  if (sees_ahead) {
    return direction.Error("marks a model that embeds text; use one that generates it");
  }

  RETURN_IF_ERROR(ReadAttentionBias(config, options));
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, options));
  model.embedding_scale = std::sqrt(static_cast<float>(model.hidden_size));
  if (const JsonNode cap = config["final_logit_softcapping"]; cap.present()) {
    ASSIGN_OR_RETURN(model.logit_cap, ReadScale(cap, 1));
  }
  for (int index = 0; index < std::ssize(model.layers); ++index) AddGemmaNorms(model, index);
  return model;
}

absl::StatusOr<ModelSpec> ReadGemma3(const JsonNode& config) {
  DecoderOptions options = GemmaOptions();
  options.default_vocabulary_size = 262208;
  options.default_layers = 26;
  ASSIGN_OR_RETURN(options.full_layer_period,
                   ReadCount(config["sliding_window_pattern"], 6, kMaxLayers));
  ASSIGN_OR_RETURN(ModelSpec model, ReadGemmaDecoder(config, options));

  ASSIGN_OR_RETURN(const float query_scalar, ReadScale(config["query_pre_attn_scalar"], 256));
  model.final_norm.weight.offset = 1;  // Every norm multiplies by 1 + w.
  for (LayerSpec& layer : model.layers) {
    AttentionLayerSpec& attention = layer.attention();
    attention.scale = 1 / std::sqrt(query_scalar);
    for (NormSpec* norm :
         {&attention.norm, &*attention.query_norm, &*attention.key_norm, &*attention.post_norm,
          &layer.feed_forward->norm, &*layer.feed_forward->post_norm}) {
      norm->weight.offset = 1;
    }
  }
  return model;
}

}  // namespace nibble
