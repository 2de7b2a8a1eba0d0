// Ministral 3 and Devstral 2.
#include "backend/model/families.h"

namespace nibble {

absl::StatusOr<ModelSpec> ReadMinistral3(const JsonNode& config) {
  const DecoderOptions options{
      .default_vocabulary_size = 131072,
      .default_width = 14336,
      .default_max_positions = 262144,
      .default_layers = 34,
      .default_kv_heads = 8,
      .default_head_dim = 128,
      .default_window = std::nullopt,
      .default_eps = 1e-5,
      .default_rope = {.parameters = R"({"rope_type": "yarn", "rope_theta": 1e6, "factor": 16,
                                         "original_max_position_embeddings": 16384, "mscale": 1,
                                         "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1})",
                       .has_query_factor = true},
      .windows = true,
  };
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, options));
  for (const LayerSpec& layer : model.layers) {
    // transformers would give such a layer the window all the same.
    if (layer.attention().window == 0 && config["sliding_window"].present()) {
      return config["layer_types"].Error(
          "leaves a layer without sliding_window, which is not supported for this model_type");
    }
    // vLLM reads the factor from this key, and transformers ignores it.
    if (layer.attention().query_factor.beta == 0 && config["llama_4_scaling"].present()) {
      return config["llama_4_scaling"].Error(
          "is not supported; give its beta as rope_parameters.llama_4_scaling_beta");
    }
  }
  return model;
}

}  // namespace nibble
