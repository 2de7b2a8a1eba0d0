// Qwen3's dense models.
#include "backend/model/families.h"

namespace nibble {

absl::StatusOr<ModelSpec> ReadQwen3(const JsonNode& config) {
  ASSIGN_OR_RETURN(DecoderOptions options, ReadQwenOptions(config));
  options.default_head_dim = 128;
  options.query_key_norms = true;
  ASSIGN_OR_RETURN(options.qkv_bias, config["attention_bias"].GetOr(false));
  options.output_bias = options.qkv_bias;
  return ReadDecoder(config, options);
}

}  // namespace nibble
