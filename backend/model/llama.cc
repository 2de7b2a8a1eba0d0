// Llama 2 and 3.x, and models in their shape such as SmolLM2.
#include "backend/model/families.h"

namespace nibble {

absl::StatusOr<ModelSpec> ReadLlama(const JsonNode& config) {
  DecoderOptions options{
      .default_vocabulary_size = 32000,
      .default_width = 11008,
      .default_max_positions = 2048,
  };
  RETURN_IF_ERROR(ReadAttentionBias(config, options));
  ASSIGN_OR_RETURN(options.feed_forward_bias, config["mlp_bias"].GetOr(false));
  return ReadDecoder(config, options);
}

}  // namespace nibble
