#pragma once

#include <cstdint>
#include <vector>

#include "base/json_file.h"

namespace nibble {

// The `post_processor` of tokenizer.json: the special tokens that surround a single text.
struct PostProcessor {
  // Every id must be below `vocabulary_size`.
  static absl::StatusOr<PostProcessor> Read(const JsonNode& stage, int32_t vocabulary_size);

  std::vector<int32_t> before;
  std::vector<int32_t> after;
};

}  // namespace nibble
