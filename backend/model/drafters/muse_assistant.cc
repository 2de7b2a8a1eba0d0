// Muse Glimmer's assistant, which is DFlash under other names and defaults.
#include <climits>

#include "backend/model/drafters/readers.h"

namespace nibble {

absl::StatusOr<DrafterSpec> ReadMuseAssistant(const JsonNode& config, const ModelSpec& target) {
  const DecoderOptions options{
      .default_vocabulary_size = target.vocabulary_size,
      .default_width = 19968,
      .default_max_positions = 131072,
      .default_layers = 5,
      .default_hidden = 6656,
      .default_kv_heads = 8,
      .default_head_dim = 128,
      .default_window = 2048,
      .default_eps = 1e-5,
      .default_rope = {.theta = 5e5},
      .query_key_norms = true,
      .windows = true,
  };
  DrafterSpec drafter{.kind = "dflash"};
  ModelSpec& decoder = drafter.decoder;
  ASSIGN_OR_RETURN(decoder, ReadDecoder(config, options));
  const int hidden = decoder.hidden_size;
  RETURN_IF_ERROR(CheckFits(config["hidden_size"], hidden, "hidden_size", target.hidden_size));
  RETURN_IF_ERROR(CheckFits(config["vocab_size"], decoder.vocabulary_size, "vocab_size",
                            target.vocabulary_size));
  // transformers leaves these two out, which would make sampled drafts far too sure.
  decoder.final_norm.weight.factor = target.final_norm.weight.factor;
  decoder.logit_cap = target.logit_cap;
  for (LayerSpec& layer : decoder.layers) {
    AttentionLayerSpec& attention = layer.attention();
    attention.two_way = true;
    // This window does not count the query's own position.
    if (attention.window > 0 && attention.window < INT_MAX) ++attention.window;
  }

  BlockSpec block{.context_norm =
                      MakeNorm("model.encoder.output_norm_enc", hidden, decoder.final_norm.eps)};
  RETURN_IF_ERROR(
      ReadBlockTokens(config["block_size"], 16, config["mask_token_id"], decoder, block));
  ASSIGN_OR_RETURN(drafter.taps, ReadTaps(config["target_layer_ids"], 1, target));
  drafter.projection =
      MakeProjection("model.encoder.fc", hidden, static_cast<int>(drafter.taps.size()) * hidden);
  drafter.method = std::move(block);
  return drafter;
}

}  // namespace nibble
