// Granite 3's mixtures of experts.
#include "backend/model/config.h"
#include "backend/model/families.h"
#include "backend/model/mixture.h"

namespace nibble {

absl::StatusOr<ModelSpec> ReadGraniteMoe(const JsonNode& config) {
  DecoderOptions options{
      .default_vocabulary_size = 32000,
      .default_width = 11008,
      .default_max_positions = 2048,
  };
  const MixtureOptions mixture{
      .router = "block_sparse_moe.router.layer",
      .experts = "block_sparse_moe.experts",
      .default_experts = 8,
      .default_top_k = 2,
  };
  RETURN_IF_ERROR(ReadAttentionBias(config, options));
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, options));

  ASSIGN_OR_RETURN(model.embedding_scale, ReadScale(config["embedding_multiplier"], 1));
  ASSIGN_OR_RETURN(const float attention_scale, ReadScale(config["attention_multiplier"], 1));
  ASSIGN_OR_RETURN(const float residual_scale, ReadScale(config["residual_multiplier"], 1));
  ASSIGN_OR_RETURN(const float logit_divisor, ReadScale(config["logits_scaling"], 1));
  model.final_norm.weight.factor = 1 / logit_divisor;
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    model.layers[layer].attention().scale = attention_scale;
    model.layers[layer].residual_scale = residual_scale;
    RETURN_IF_ERROR(ReplaceWithMixture(config, mixture, layer, model));
  }
  return model;
}

}  // namespace nibble
