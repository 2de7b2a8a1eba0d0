#pragma once

#include <filesystem>

#include "base/json_file.h"

namespace nibble {

// The documents that together describe a tokenizer. All but the first may be absent.
struct TokenizerFiles {
  // `model_config` is the config.json of the model that the tokenizer serves, which for an
  // adapter's tokenizer lies in another folder.
  static absl::StatusOr<TokenizerFiles> Read(const std::filesystem::path& folder,
                                             const std::filesystem::path& model_config);

  JsonNode tokenizer;           // tokenizer.json
  JsonNode config;              // tokenizer_config.json
  JsonNode special_tokens_map;  // special_tokens_map.json
  JsonNode added_tokens;        // added_tokens.json
  JsonNode model_config;        // config.json
};

}  // namespace nibble
