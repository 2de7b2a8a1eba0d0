#include "backend/model/drafters/readers.h"

#include "backend/model/config.h"
#include "backend/model/families.h"

namespace nibble {

absl::Status CheckFits(const JsonNode& key, int size, const char* target_key, int target_size) {
  if (size == target_size) return absl::OkStatus();
  return key.Error("is ", size, ", but the model's ", target_key, " is ", target_size,
                   kUseOwnDrafter);
}

JsonNode NestedOrTop(const JsonNode& config, const char* section, const char* key) {
  const JsonNode nested = config[section][key];
  return nested.present() ? nested : config[key];
}

JsonNode LayersConfig(const JsonNode& config) {
  const JsonNode nested = config["transformer_layer_config"];
  return nested.present() ? nested : config;
}

absl::StatusOr<DecoderOptions> ReadDrafterOptions(const JsonNode& layers) {
  ASSIGN_OR_RETURN(const std::string type, layers["model_type"].GetOr<std::string>("qwen3"));
  DecoderOptions options{.default_vocabulary_size = 32000,
                         .default_width = 11008,
                         .default_max_positions = 2048,
                         .default_window = std::nullopt,
                         .windows = layers["layer_types"].present()};
  if (type == "qwen3") {
    ASSIGN_OR_RETURN(options, ReadQwenOptions(layers));
    options.default_head_dim = 128;
    options.query_key_norms = true;
  }
  RETURN_IF_ERROR(ReadAttentionBias(layers, options));
  ASSIGN_OR_RETURN(options.feed_forward_bias, layers["mlp_bias"].GetOr(false));
  return options;
}

absl::StatusOr<std::vector<int>> ReadTaps(const JsonNode& list, int offset,
                                          const ModelSpec& target) {
  constexpr size_t kMaxTaps = 16;
  ASSIGN_OR_RETURN(const std::vector<JsonNode> items, list.Items());
  if (items.empty() || items.size() > kMaxTaps) {
    return list.Error("must list from 1 to ", kMaxTaps, " of the model's layers");
  }
  const auto layers = static_cast<int>(target.layers.size());
  std::vector<int> taps;
  for (const JsonNode& item : items) {
    ASSIGN_OR_RETURN(const int id, item.Get<int>());
    if (id < -offset || id > layers - offset) {
      return item.Error("is ", id, ", but the model has ", layers, " layers", kUseOwnDrafter);
    }
    taps.push_back(id + offset);
  }
  return taps;
}

absl::Status ReadBlockTokens(const JsonNode& size, int default_size, const JsonNode& mask,
                             const ModelSpec& decoder, BlockSpec& block) {
  ASSIGN_OR_RETURN(block.size, size.GetOr(default_size));
  if (block.size < 2) return size.Error("must be at least 2, but is ", block.size);
  ASSIGN_OR_RETURN(block.mask_token, mask.Get<int>());
  if (block.mask_token < 0 || block.mask_token >= decoder.vocabulary_size) {
    return mask.Error("is ", block.mask_token, ", but the model has ", decoder.vocabulary_size,
                      " tokens", kUseOwnDrafter);
  }
  return absl::OkStatus();
}

absl::Status ReadReducedHead(const JsonNode& config, int fallback, DrafterSpec& drafter) {
  ModelSpec& decoder = drafter.decoder;
  ASSIGN_OR_RETURN(const int rows,
                   ReadCount(config["draft_vocab_size"], fallback, decoder.vocabulary_size));
  if (rows == decoder.vocabulary_size) return absl::OkStatus();
  decoder.head.rows = decoder.vocabulary_size = rows;
  drafter.needs_head = true;
  drafter.head_tokens = {"model.d2t", rows, /*is_relative=*/true};
  return absl::OkStatus();
}

}  // namespace nibble
