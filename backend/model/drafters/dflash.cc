// DFlash and DFlash 2, in their authors' layout and in that of speculators.
#include <climits>
#include <cmath>

#include "backend/model/config.h"
#include "backend/model/drafters/readers.h"
#include "kernels/spec/sampling.h"

namespace nibble {
namespace {

JsonNode Key(const JsonNode& config, const char* key) {
  return NestedOrTop(config, "dflash_config", key);
}

bool IsSpeculators(const JsonNode& config) { return config["speculators_model_type"].present(); }

// Without a list, the taps are spread evenly over all but the first and the last few layers.
absl::StatusOr<std::vector<int>> ReadDFlashTaps(const JsonNode& config, const ModelSpec& target,
                                                int count) {
  if (IsSpeculators(config)) return ReadTaps(config["aux_hidden_state_layer_ids"], 0, target);
  const JsonNode list = Key(config, "target_layer_ids");
  const auto layers = static_cast<int>(target.layers.size());
  if (list.present() || layers < 4) return ReadTaps(list, 1, target);
  if (count == 1) return std::vector<int>{layers / 2 + 1};
  std::vector<int> taps(count);
  for (int i = 0; i < count; ++i) {
    taps[i] = 1 + static_cast<int>(std::nearbyint(1 + i * (layers - 4.0) / (count - 1)));
  }
  return taps;
}

// Within a block, full layers see both ways and sliding ones do not, unless the config says so.
absl::Status ReadDirections(const JsonNode& config, bool second_version, ModelSpec& decoder) {
  const auto count = static_cast<int>(decoder.layers.size());
  const JsonNode causal_node =
      config["is_causal"].present() ? config["is_causal"] : Key(config, "causal");
  ASSIGN_OR_RETURN(const bool has_own_window, Key(config, "use_swa").GetOr(false));
  if (has_own_window) {
    return Key(config, "use_swa")
        .Error("is not supported; give layer_types and sliding_window instead");
  }
  ASSIGN_OR_RETURN(
      const std::vector<bool> slides,
      ReadLayerTypes(LayersConfig(config), count, "sliding_attention", count, INT_MAX));
  ASSIGN_OR_RETURN(const std::optional<bool> causal, causal_node.GetOptional<bool>());
  ASSIGN_OR_RETURN(const bool all_two_way, config["sliding_window_non_causal"].GetOr(
                                               second_version && IsSpeculators(config)));
  for (int index = 0; index < count; ++index) {
    decoder.layers[index].attention().two_way = !causal.value_or(slides[index] && !all_two_way);
  }
  return absl::OkStatus();
}

// The authors' drafters were trained on the output of the target's embedding module, which in Gemma
// includes its scale. speculators looks the rows up itself.
absl::Status ReadScales(const JsonNode& config, const ModelSpec& target, ModelSpec& decoder) {
  ASSIGN_OR_RETURN(decoder.embedding_scale,
                   ReadScale(Key(config, "input_embedding_scale"),
                             IsSpeculators(config) ? 1 : target.embedding_scale));
  ASSIGN_OR_RETURN(decoder.final_norm.weight.factor,
                   ReadScale(Key(config, "output_multiplier"), 1));
  const JsonNode cap_node = Key(config, "final_logit_softcapping");
  ASSIGN_OR_RETURN(const double cap, cap_node.GetOr(0.0));
  if (cap != 0) {
    ASSIGN_OR_RETURN(decoder.logit_cap, ReadScale(cap_node, 1));
  }
  return absl::OkStatus();
}

absl::Status AddConvolutions(const JsonNode& config, ModelSpec& decoder, BlockSpec& block) {
  const int hidden = decoder.hidden_size;
  const JsonNode group_node = Key(config, "conv_group_size");
  ASSIGN_OR_RETURN(const int kernel, ReadCount(Key(config, "conv_kernel_size"), 2, 1 + kMaxDrafts));
  ASSIGN_OR_RETURN(const int group, ReadCount(group_node, 16, hidden));
  if (hidden % group != 0) {
    return group_node.Error("(", group, ") must divide hidden_size (", hidden, ")");
  }
  for (int index = 0; index < std::ssize(decoder.layers); ++index) {
    LayerSpec& layer = decoder.layers[index];
    layer.attention().input_is_given = layer.feed_forward->input_is_given = true;
    for (const char* name : {"attention_conv.", "mlp_conv."}) {
      const std::string module = LayerModule(index, name);
      block.convolutions.push_back(
          {module + "base_kernel",
           MakeProjection(module + "kernel_projection", 2 * kernel * (hidden / group), hidden),
           kernel, group});
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<SelectorSpec> ReadSelector(const JsonNode& config, const ModelSpec& decoder) {
  const std::string module = "model.candidate_selector.";
  ASSIGN_OR_RETURN(const int rank, ReadCount(Key(config, "selector_rank"), 256, kMaxWidth));
  const auto codebook = [&](const char* name) {
    return MatrixSpec{module + name, decoder.vocabulary_size, rank, MatrixSpec::Role::kEmbedding};
  };
  SelectorSpec selector{
      .predecessors = codebook("predecessor_codebook"),
      .successors = codebook("successor_codebook"),
      .hidden = MakeProjection(module + "hidden_projection", rank, decoder.hidden_size),
      // The final norm holds output_multiplier, which is meant for the logits alone.
      .pair_scale = 1 / decoder.final_norm.weight.factor,
  };
  ASSIGN_OR_RETURN(selector.candidates,
                   ReadCount(Key(config, "selector_top_k"), 16,
                             std::min(kMaxTopLogprobs, decoder.vocabulary_size)));
  return selector;
}

absl::StatusOr<BlockSpec> ReadBlock(const JsonNode& config, const ModelSpec& decoder) {
  BlockSpec block{.context_norm =
                      MakeNorm("model.hidden_norm", decoder.hidden_size, decoder.final_norm.eps)};
  RETURN_IF_ERROR(ReadBlockTokens(Key(config, "block_size"), IsSpeculators(config) ? 8 : 16,
                                  Key(config, "mask_token_id"), decoder, block));
  ASSIGN_OR_RETURN(block.predicts_next, Key(config, "sample_from_anchor").GetOr(false));
  return block;
}

absl::StatusOr<ModelSpec> ReadLayers(const JsonNode& config, const ModelSpec& target) {
  for (const char* key : {"projector_type", "markov_rank"}) {
    if (const JsonNode node = Key(config, key); node.present()) {
      return node.Error("marks a variant of DFlash such as DSpark or Domino, which is not ",
                        "supported; use DFlash or DFlash 2");
    }
  }
  const JsonNode layers = LayersConfig(config), depth_node = config["num_target_layers"];
  ASSIGN_OR_RETURN(DecoderOptions options, ReadDrafterOptions(layers));
  options.query_key_norms = true;  // The layers are Qwen3's, whatever the model_type.
  options.first_window_layer = kMaxLayers;
  ASSIGN_OR_RETURN(ModelSpec decoder, ReadDecoder(layers, options));
  RETURN_IF_ERROR(
      CheckFits(layers["hidden_size"], decoder.hidden_size, "hidden_size", target.hidden_size));
  RETURN_IF_ERROR(CheckFits(layers["vocab_size"], decoder.vocabulary_size, "vocab_size",
                            target.vocabulary_size));
  const auto target_depth = static_cast<int>(target.layers.size());
  ASSIGN_OR_RETURN(const int depth, depth_node.GetOr(target_depth));
  RETURN_IF_ERROR(CheckFits(depth_node, depth, "num_hidden_layers", target_depth));
  return decoder;
}

}  // namespace

absl::StatusOr<DrafterSpec> ReadDFlash(const JsonNode& config, const ModelSpec& target,
                                       bool second_version) {
  DrafterSpec drafter{.kind = "dflash"};
  ModelSpec& decoder = drafter.decoder;
  ASSIGN_OR_RETURN(decoder, ReadLayers(config, target));
  RETURN_IF_ERROR(ReadDirections(config, second_version, decoder));
  RETURN_IF_ERROR(ReadScales(config, target, decoder));
  ASSIGN_OR_RETURN(BlockSpec block, ReadBlock(config, decoder));
  RETURN_IF_ERROR(ReadReducedHead(config, target.vocabulary_size, drafter));
  if (second_version) {
    RETURN_IF_ERROR(CheckFits(config["draft_vocab_size"], decoder.vocabulary_size, "vocab_size",
                              target.vocabulary_size));
    RETURN_IF_ERROR(AddConvolutions(config, decoder, block));
    ASSIGN_OR_RETURN(block.selector, ReadSelector(config, decoder));
  }
  ASSIGN_OR_RETURN(drafter.taps,
                   ReadDFlashTaps(config, target, static_cast<int>(decoder.layers.size())));
  drafter.projection = MakeProjection("model.fc", decoder.hidden_size,
                                      static_cast<int>(drafter.taps.size()) * decoder.hidden_size);
  drafter.method = std::move(block);
  return drafter;
}

}  // namespace nibble
