// The decoder that Llama and its relatives share, with transformers' config keys and tensor names.
#pragma once

#include <optional>

#include "backend/model/model_spec.h"
#include "base/json_file.h"

namespace nibble {

// How a family differs from the others.
struct DecoderOptions {
  // The defaults of its config class in transformers, for keys that a config leaves out.
  int default_vocabulary_size = 0;
  int default_width = 0;
  int default_max_positions = 0;
  std::optional<int> default_kv_heads;  // Else as many as query heads.
  std::optional<int> default_head_dim;  // Else the hidden size over the query heads.

  bool qkv_bias = false, output_bias = false, feed_forward_bias = false;
  bool query_key_norms = false;

  // If true, sliding_window applies to the layers that layer_types marks, or without that key to
  // those from `first_window_layer` on.
  bool windows = false;
  int first_window_layer = 0;
};

absl::StatusOr<ModelSpec> ReadDecoder(const JsonNode& config, const DecoderOptions& options);

}  // namespace nibble
