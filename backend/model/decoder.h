// The decoder that Llama and its relatives share, with transformers' config keys and tensor names.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "backend/model/model_spec.h"
#include "backend/model/rope_config.h"
#include "base/json_file.h"

namespace nibble {

// These limits are far above any real model's sizes, and low enough that no product of two
// overflows.
inline constexpr int kMaxLayers = 4096, kMaxHeads = 4096;
inline constexpr int kMaxWidth = 1 << 18, kMaxVocabulary = 1 << 24;

struct Heads {
  int query = 0, kv = 0, dim = 0;
};

// Returns `heads` with its number of KV heads and its head size overridden by these keys, where
// they are present.
absl::StatusOr<Heads> ReadHeads(const JsonNode& kv_heads, const JsonNode& head_dim, Heads heads);

// How a family differs from the others.
struct DecoderOptions {
  // The defaults of its config class in transformers, for keys that a config leaves out.
  int default_vocabulary_size = 0;
  int default_width = 0;
  int default_max_positions = 0;
  int default_layers = 32, default_hidden = 4096, default_heads = 32;
  std::optional<int> default_kv_heads;  // Else as many as query heads.
  std::optional<int> default_head_dim;  // Else the hidden size over the query heads.
  std::optional<int> default_window = 4096;
  double default_eps = 1e-6;
  bool default_tied = false;
  RopeDefaults default_rope;
  // A family whose activation is fixed has a null key.
  const char *activation_key = "hidden_act", *default_activation = "silu";
  const char *width_key = "intermediate_size", *feed_forward_module = "mlp";

  bool qkv_bias = false, output_bias = false, feed_forward_bias = false;
  bool query_key_norms = false, gated_attention = false;

  // If true, sliding_window applies to the layers that layer_types marks. Without that key it
  // applies from `first_window_layer` on, but not to each `full_layer_period`th layer.
  bool windows = false;
  int first_window_layer = 0;
  std::optional<int> full_layer_period;
  bool last_layer_is_full = false;  // Whatever the config says.

  // If set, it gives each layer's heads, from those of the config's top level.
  std::function<absl::StatusOr<Heads>(int layer, bool slides, Heads common)> layer_heads;
};

absl::StatusOr<ModelSpec> ReadDecoder(const JsonNode& config, const DecoderOptions& options);

// Whether layer_types gives each layer `type` rather than full_attention. Without that key the
// layers from `first` on have it, but for each `full_period`th.
absl::StatusOr<std::vector<bool>> ReadLayerTypes(const JsonNode& config, int layers,
                                                 const std::string& type, int first,
                                                 int full_period);

// Sets the biases of all four attention projections from attention_bias.
absl::Status ReadAttentionBias(const JsonNode& config, DecoderOptions& options);

// Helpers for the modules that a family adds to the decoder. A `module` is a tensor's name without
// ".weight".
std::string LayerModule(int layer, const std::string& module);
ProjectionSpec MakeProjection(const std::string& module, int rows, int columns, bool bias = false);
NormSpec MakeNorm(const std::string& module, int size, float eps);

}  // namespace nibble
