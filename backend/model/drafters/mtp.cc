// The multi-token prediction (MTP) layer of Qwen3.5 and Qwen3-Next, which has the shape of the
// target's attention layers.
#include <algorithm>

#include "backend/model/drafters/readers.h"
#include "kernels/spec/drafting.h"

namespace nibble {
namespace {

JsonNode TextConfig(const JsonNode& config) {
  return config["text_config"].present() ? config["text_config"] : config;
}

}  // namespace

absl::StatusOr<DrafterSpec> MtpOf(const ModelSpec& target) {
  const auto layer = std::ranges::find_if(target.layers, [](const LayerSpec& each) {
    return each.has_attention() && each.attention().gated;
  });
  if (layer == target.layers.end() || target.hidden_size > JoinParams::kMaxColumns) {
    return absl::NotFoundError(absl::StrCat("this ", target.architecture, " has no MTP layer"));
  }
  const int hidden = target.hidden_size;
  const auto norm = [&](const char* module) {
    NormSpec spec = MakeNorm(module, hidden, target.final_norm.eps);
    spec.weight.offset = 1;
    return spec;
  };
  DrafterSpec drafter{
      .kind = "mtp",
      .decoder = target,
      .method = ChainSpec{.embedding_norm = norm("model.pre_fc_norm_embedding"),
                          .feature_norm = norm("model.pre_fc_norm_hidden"),
                          .input = MakeProjection("model.fc", hidden, 2 * hidden),
                          .normed_output = true},
      .only_layer = LayerModule(static_cast<int>(layer - target.layers.begin()), ""),
      .is_inside_model = true,
  };
  drafter.decoder.layers = {*layer};
  return drafter;
}

absl::StatusOr<bool> DeclaresMtp(const JsonNode& config) {
  ASSIGN_OR_RETURN(const int layers, TextConfig(config)["mtp_num_hidden_layers"].GetOr(0));
  return layers > 0;
}

absl::StatusOr<DrafterSpec> ReadMtp(const JsonNode& config, const ModelSpec& target) {
  ASSIGN_OR_RETURN(const std::string type, config["model_type"].Get<std::string>());
  absl::StatusOr<DrafterSpec> drafter = MtpOf(target);
  if (!drafter.ok()) {
    return config["model_type"].Error("is \"", type, "\", but the model is a ", target.architecture,
                                      kUseOwnDrafter);
  }
  for (const auto& [key, wanted] : {std::pair("hidden_size", target.hidden_size),
                                    std::pair("vocab_size", target.vocabulary_size)}) {
    const JsonNode node = TextConfig(config)[key];
    ASSIGN_OR_RETURN(const int size, node.GetOr(wanted));
    RETURN_IF_ERROR(CheckFits(node, size, key, wanted));
  }
  // mlx-vlm saves the layer by itself, with 1 added to its norms.
  drafter->offsets_added = type.ends_with("_mtp");
  drafter->is_inside_model = !drafter->offsets_added;
  return drafter;
}

}  // namespace nibble
