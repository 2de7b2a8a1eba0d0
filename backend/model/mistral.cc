// Mistral, and Ministral, whose layer_types leave some layers without the window.
#include "backend/model/families.h"

namespace nibble {

absl::StatusOr<ModelSpec> ReadMistral(const JsonNode& config) {
  const DecoderOptions options{
      .default_vocabulary_size = 32000,
      .default_width = 14336,
      .default_max_positions = 131072,
      .default_kv_heads = 8,
      .windows = true,
  };
  return ReadDecoder(config, options);
}

}  // namespace nibble
