// Qwen3's dense models.
#include "backend/model/families.h"

namespace nibble {

absl::StatusOr<ModelSpec> ReadQwen3(const JsonNode& config) {
  ASSIGN_OR_RETURN(DecoderOptions options, ReadQwenOptions(config));
  options.default_head_dim = 128;
  options.query_key_norms = true;
  RETURN_IF_ERROR(ReadAttentionBias(config, options));
  return ReadDecoder(config, options);
}

}  // namespace nibble
