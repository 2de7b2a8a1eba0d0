// Mixtral.
#include "backend/model/families.h"
#include "backend/model/mixture.h"

namespace nibble {

absl::StatusOr<ModelSpec> ReadMixtral(const JsonNode& config) {
  const DecoderOptions options{
      .default_vocabulary_size = 32000,
      .default_width = 14336,
      .default_max_positions = 131072,
      .default_kv_heads = 8,
      .default_window = std::nullopt,
      .default_eps = 1e-5,
      .default_rope = {.theta = 1e6},
      .windows = true,
  };
  const MixtureOptions mixture{
      .router = "block_sparse_moe.gate",
      .experts = "block_sparse_moe.experts",
      .default_experts = 8,
      .default_top_k = 2,
  };
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, options));
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    RETURN_IF_ERROR(ReplaceWithMixture(config, mixture, layer, model));
  }
  return model;
}

}  // namespace nibble
