// gpt-oss.
#include "backend/model/config.h"
#include "backend/model/families.h"
#include "backend/model/mixture.h"

namespace nibble {

absl::StatusOr<ModelSpec> ReadGptOss(const JsonNode& config) {
  DecoderOptions options{
      .default_vocabulary_size = 201088,
      .default_width = 2880,
      .default_max_positions = 131072,
      .default_layers = 36,
      .default_hidden = 2880,
      .default_heads = 64,
      .default_kv_heads = 8,
      .default_head_dim = 64,
      .default_window = 128,
      .default_eps = 1e-5,
      .default_rope = {.theta = 150000,
                       .parameters = R"({"rope_type": "yarn", "factor": 32, "truncate": false,
                                         "original_max_position_embeddings": 4096})"},
      .activation_key = nullptr,
      .windows = true,
      .full_layer_period = 2,
  };
  ASSIGN_OR_RETURN(options.qkv_bias, config["attention_bias"].GetOr(true));
  options.output_bias = options.qkv_bias;
  const MixtureOptions mixture{
      .router = "mlp.router",
      .experts = "mlp.experts",
      .default_experts = 128,
      .default_top_k = 4,
      .biases = true,
  };
  ASSIGN_OR_RETURN(const float gain, ReadScale(config["swiglu_alpha"], 1.702));
  ASSIGN_OR_RETURN(const float limit, ReadScale(config["swiglu_limit"], 7));
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, options));
  for (int index = 0; index < std::ssize(model.layers); ++index) {
    RETURN_IF_ERROR(ReplaceWithMixture(config, mixture, index, model));
    LayerSpec& layer = model.layers[index];
    layer.mixture->activation = Activation::Clamped(gain, limit);
    layer.mixture->gate_up.interleaved = layer.mixture->down.interleaved = true;
    layer.attention().sinks = VectorSpec{LayerModule(index, "self_attn.sinks"),
                                         layer.attention().query_heads, VectorSpec::Role::kBias};
  }
  return model;
}

}  // namespace nibble
