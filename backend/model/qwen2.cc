// Qwen2 and Qwen2.5.
#include "backend/model/families.h"

namespace nibble {

absl::StatusOr<DecoderOptions> ReadQwenOptions(const JsonNode& config) {
  DecoderOptions options{
      .default_vocabulary_size = 151936,
      .default_width = 22016,
      .default_max_positions = 32768,
      .default_kv_heads = 32,
  };
  ASSIGN_OR_RETURN(options.windows, config["use_sliding_window"].GetOr(false));
  ASSIGN_OR_RETURN(options.first_window_layer, config["max_window_layers"].GetOr(28));
  return options;
}

absl::StatusOr<ModelSpec> ReadQwen2(const JsonNode& config) {
  ASSIGN_OR_RETURN(DecoderOptions options, ReadQwenOptions(config));
  options.qkv_bias = true;  // Qwen2 always has these biases, and its config has no key for them.
  return ReadDecoder(config, options);
}

}  // namespace nibble
