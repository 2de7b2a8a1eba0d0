// EAGLE-3, in SpecForge's layout and in that of speculators.
#include "backend/model/drafters/readers.h"

namespace nibble {
namespace {

// Some releases of SpecForge put a key in spec_config.
JsonNode Key(const JsonNode& config, const char* key) {
  return NestedOrTop(config, "spec_config", key);
}

absl::StatusOr<std::vector<int>> ReadEagleTaps(const JsonNode& config, const ModelSpec& target) {
  constexpr char kKey[] = "eagle_aux_hidden_state_layer_ids";
  const JsonNode nested = config["eagle_config"], uses_taps = nested["use_aux_hidden_state"];
  ASSIGN_OR_RETURN(const bool has_taps, uses_taps.GetOr(true));
  if (!has_taps) return uses_taps.Error("is false, which is not supported");
  if (config[kKey].present()) return ReadTaps(config[kKey], 0, target);
  if (nested[kKey].present()) return ReadTaps(nested[kKey], 1, target);
  const auto layers = static_cast<int>(target.layers.size());
  if (layers < 3) return config[kKey].Error("is needed for a model of ", layers, " layers");
  return std::vector<int>{2, layers / 2, layers - 3};
}

absl::StatusOr<std::vector<NormSpec>> ReadTapNorms(const JsonNode& config, int taps, int size,
                                                   float eps) {
  ASSIGN_OR_RETURN(const bool together, config["norm_before_fc"].GetOr(false));
  ASSIGN_OR_RETURN(const bool apart, Key(config, "fc_norm").GetOr(false));
  if (together && apart) return Key(config, "fc_norm").Error("cannot be set with norm_before_fc");
  std::vector<NormSpec> norms;
  if (together) norms.push_back(MakeNorm("model.input_norm", taps * size, eps));
  for (int tap = 0; apart && tap < taps; ++tap) {
    norms.push_back(MakeNorm(absl::StrCat("model.fc_norm.", tap), size, eps));
  }
  return norms;
}

absl::StatusOr<ModelSpec> ReadLayer(const JsonNode& config) {
  const JsonNode layers = LayersConfig(config);
  ASSIGN_OR_RETURN(DecoderOptions options, ReadDrafterOptions(layers));
  options.default_layers = 1;
  options.default_rope.leading_fraction = 1;
  // SpecForge's class has a Llama layer, whatever the model_type.
  ASSIGN_OR_RETURN(const std::vector<JsonNode> classes, config["architectures"].Items());
  if (!classes.empty() &&
      classes.front().GetOr<std::string>("").value_or("").starts_with("LlamaFor")) {
    options.query_key_norms = false;
  }
  ASSIGN_OR_RETURN(ModelSpec decoder, ReadDecoder(layers, options));
  if (decoder.layers.size() != 1) {
    return layers["num_hidden_layers"].Error("is ", decoder.layers.size(),
                                             ", but an EAGLE-3 drafter must have one layer");
  }
  AttentionLayerSpec& attention = decoder.layers[0].attention();
  attention.input_is_given = true;
  for (ProjectionSpec* projection : {&attention.query, &attention.key, &attention.value}) {
    projection->weight.columns *= 2;
  }
  return decoder;
}

}  // namespace

absl::StatusOr<DrafterSpec> ReadEagle3(const JsonNode& config, const ModelSpec& target) {
  DrafterSpec drafter{.kind = "eagle3", .needs_head = true, .only_layer = LayerModule(0, "")};
  ASSIGN_OR_RETURN(drafter.decoder, ReadLayer(config));
  const JsonNode layers = LayersConfig(config), stated_size = Key(config, "target_hidden_size");
  const int hidden = drafter.decoder.hidden_size;
  const float eps = drafter.decoder.final_norm.eps;
  ASSIGN_OR_RETURN(const int tap_size, stated_size.GetOr(hidden));
  RETURN_IF_ERROR(CheckFits(stated_size.present() ? stated_size : layers["hidden_size"], tap_size,
                            "hidden_size", target.hidden_size));
  RETURN_IF_ERROR(CheckFits(layers["vocab_size"], drafter.decoder.vocabulary_size, "vocab_size",
                            target.vocabulary_size));
  drafter.needs_embedding = hidden != target.hidden_size;
  RETURN_IF_ERROR(ReadReducedHead(config, target.vocabulary_size, drafter));

  ASSIGN_OR_RETURN(drafter.taps, ReadEagleTaps(config, target));
  const auto taps = static_cast<int>(drafter.taps.size());
  ASSIGN_OR_RETURN(drafter.tap_norms, ReadTapNorms(config, taps, tap_size, eps));
  drafter.projection = MakeProjection("model.fc", hidden, taps * tap_size);

  ChainSpec chain{.embedding_norm = drafter.decoder.layers[0].attention().norm,
                  .feature_norm = MakeNorm(LayerModule(0, "hidden_norm"), hidden, eps)};
  ASSIGN_OR_RETURN(chain.normed_residual, config["norm_before_residual"].GetOr(false));
  ASSIGN_OR_RETURN(chain.normed_output, Key(config, "norm_output").GetOr(false));
  drafter.method = chain;
  return drafter;
}

}  // namespace nibble
