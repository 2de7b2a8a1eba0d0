// Qwen3's mixtures of experts.
#include <vector>

#include "backend/model/config.h"
#include "backend/model/families.h"
#include "backend/model/mixture.h"

namespace nibble {

absl::StatusOr<std::vector<bool>> ReadQwenSparseLayers(const JsonNode& config, int layers) {
  ASSIGN_OR_RETURN(const int step, ReadCount(config["decoder_sparse_step"], 1, kMaxLayers));
  std::vector<bool> sparse(layers);
  for (int layer = step - 1; layer < layers; layer += step) sparse[layer] = true;
  ASSIGN_OR_RETURN(const std::vector<JsonNode> listed, config["mlp_only_layers"].Items());
  for (const JsonNode& item : listed) {
    ASSIGN_OR_RETURN(const int layer, item.Get<int>());
    if (layer >= 0 && layer < layers) sparse[layer] = false;
  }
  return sparse;
}

absl::StatusOr<ModelSpec> ReadQwen3Moe(const JsonNode& config) {
  DecoderOptions options{
      .default_vocabulary_size = 151936,
      .default_width = 6144,
      .default_max_positions = 32768,
      .default_layers = 24,
      .default_hidden = 2048,
      .default_kv_heads = 4,
      .query_key_norms = true,
  };
  RETURN_IF_ERROR(ReadAttentionBias(config, options));
  // Unlike Qwen3's dense models, these ignore max_window_layers.
  ASSIGN_OR_RETURN(options.windows, config["use_sliding_window"].GetOr(false));
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, options));

  MixtureOptions mixture{
      .router = "mlp.gate", .experts = "mlp.experts", .default_experts = 128, .default_top_k = 8};
  ASSIGN_OR_RETURN(mixture.width, ReadCount(config["moe_intermediate_size"], 768, kMaxWidth));
  ASSIGN_OR_RETURN(mixture.renormalize, config["norm_topk_prob"].GetOr(false));
  const auto layers = static_cast<int>(model.layers.size());
  ASSIGN_OR_RETURN(const std::vector<bool> sparse, ReadQwenSparseLayers(config, layers));
  for (int layer = 0; layer < layers; ++layer) {
    if (sparse[layer]) RETURN_IF_ERROR(ReplaceWithMixture(config, mixture, layer, model));
  }
  return model;
}

}  // namespace nibble
