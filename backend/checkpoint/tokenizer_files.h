#pragma once

#include "base/json_file.h"

namespace nibble {

// The documents that together describe a tokenizer. All but the first may be absent.
struct TokenizerFiles {
  JsonNode tokenizer;           // tokenizer.json
  JsonNode config;              // tokenizer_config.json
  JsonNode special_tokens_map;  // special_tokens_map.json
  JsonNode added_tokens;        // added_tokens.json
};

}  // namespace nibble
