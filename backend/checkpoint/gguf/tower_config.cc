#include "backend/checkpoint/gguf/tower_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "backend/checkpoint/gguf/config.h"
#include "backend/checkpoint/gguf/vocabulary.h"
#include "backend/model/decoder.h"

namespace nibble::gguf {
namespace {

using nlohmann::json;

std::string ArchitectureOf(const Files& model) {
  return std::string(model.KeysUnder("general.").String("architecture").value_or(""));
}

// Builds config.json, with the processor's settings under image_processor. A fault leaves a
// placeholder, and Finish reports it.
class Translator {
 public:
  Translator(const Files& model, const Files& mmproj, Vocabulary vocabulary)
      : model_(model),
        mmproj_(mmproj),
        vocabulary_(std::move(vocabulary)),
        keys_(mmproj.KeysUnder("clip.vision.")) {}

  void Qwen35() {
    config_["model_type"] = "qwen3_5";
    config_["image_token_id"] = TokenId("<|image_pad|>");
    Keys decoder = model_.KeysUnder(ArchitectureOf(model_) + ".");
    std::vector<double> sections = decoder.Numbers("rope.dimension_sections");
    status_.Update(decoder.status());
    if (sections.size() == 4) sections.pop_back();  // llama.cpp has a fourth axis, which is unused.
    if (!sections.empty()) config_["text_config"]["rope_parameters"]["mrope_section"] = sections;

    const int patch = Size("patch_size"), merge = Size("spatial_merge_size");
    const int64_t side = Size("image_size") / patch;
    config_["vision_config"] = {{"hidden_size", Size("embedding_length")},
                                {"intermediate_size", Size("feed_forward_length")},
                                {"depth", Size("block_count")},
                                {"num_heads", Size("attention.head_count")},
                                {"patch_size", patch},
                                {"spatial_merge_size", merge},
                                {"num_position_embeddings", side * side}};
    config_["image_processor"] = {
        {"patch_size", patch},
        {"merge_size", merge},
        {"min_pixels", keys_.Integer("image_min_pixels", 1).value_or(1 << 16)},
        {"max_pixels", keys_.Integer("image_max_pixels", 1).value_or(1 << 24)},
        {"image_mean", keys_.Numbers("image_mean")},
        {"image_std", keys_.Numbers("image_std")}};
  }

  void Gemma4(const ModelSpec& decoder) {
    config_["model_type"] = "gemma4";
    config_["image_token_id"] = TokenId("<|image|>");
    config_["boi_token_id"] = TokenId("<|image>");
    config_["eoi_token_id"] = TokenId("<image|>");
    json& text = config_["text_config"];
    if (vocabulary_.named.contains("pad_token"))
      text["pad_token_id"] = vocabulary_.named["pad_token"];
    // Only E2B and E4B are causal inside an image, and only they have per-layer inputs.
    if (!decoder.per_layer_inputs) text["use_bidirectional_attention"] = "vision";

    const int hidden = Size("embedding_length"), heads = Size("attention.head_count");
    const int patch = Size("patch_size");
    json& vision = config_["vision_config"];
    vision = {{"hidden_size", hidden},
              {"intermediate_size", Size("feed_forward_length")},
              {"num_hidden_layers", Size("block_count")},
              {"num_attention_heads", heads},
              {"num_key_value_heads", heads},
              {"head_dim", hidden / heads},
              {"patch_size", patch},
              {"use_clipped_linears", mmproj_.Has("v.blk.0.attn_q.input_min")},
              {"standardize", mmproj_.Has("v.std_bias")}};
    if (const auto table = mmproj_.Require("v.position_embd.weight");
        table.ok() && (*table)->shape.size() == 3) {
      vision["position_embedding_size"] = (*table)->shape[1];
    }
    config_["image_processor"] = {{"patch_size", patch}};
  }

  absl::StatusOr<JsonNode> Finish(const char* projector, const ModelSpec& decoder) {
    // A file that has an audio tower too names each tower's type apart.
    std::optional<std::string_view> type = keys_.String("projector_type");
    if (!type) type = mmproj_.KeysUnder("clip.").String("projector_type");
    if (type != projector) {
      return Invalid(mmproj_.name(), " holds ",
                     type ? "a tower of type " + Escaped(*type) : "no tower",
                     ", but the model needs one of type ", projector);
    }
    if (const int width = Size("projection_dim"); width != decoder.hidden_size) {
      keys_.Fail("projection_dim", "is ", width, ", but the model's width is ", decoder.hidden_size,
                 "; the file belongs to another model");
    }
    RETURN_IF_ERROR(keys_.status());
    RETURN_IF_ERROR(status_);
    return JsonNode::Parse(config_.dump(), ConfigName(mmproj_.name()));
  }

 private:
  int Size(const std::string& name) {
    if (!keys_.Has(name)) keys_.Fail(name, "is missing");
    return keys_.Integer(name, 1, kMaxWidth).value_or(1);
  }

  int64_t TokenId(const char* spelling) {
    const auto& tokens = vocabulary_.tokens;
    const auto found = std::ranges::find(tokens, spelling, &Vocabulary::Token::spelling);
    if (found == tokens.end()) status_.Update(Invalid(model_.name(), " has no token ", spelling));
    return found - tokens.begin();
  }

  const Files& model_;
  const Files& mmproj_;
  Vocabulary vocabulary_;
  Keys keys_;
  json config_;
  absl::Status status_;
};

}  // namespace

bool TakesTower(const Files& model) {
  const std::string architecture = ArchitectureOf(model);
  return architecture == "gemma4" || architecture == "qwen35" || architecture == "qwen35moe";
}

absl::StatusOr<TowerSpec> TranslateTower(const Files& model, const Files& mmproj,
                                         const ModelSpec& decoder, int max_tokens) {
  ASSIGN_OR_RETURN(Vocabulary vocabulary, Vocabulary::Read(model));
  Translator translator(model, mmproj, std::move(vocabulary));
  const bool is_gemma = ArchitectureOf(model) == "gemma4";
  if (is_gemma) {
    translator.Gemma4(decoder);
  } else {
    translator.Qwen35();
  }
  ASSIGN_OR_RETURN(const JsonNode config,
                   translator.Finish(is_gemma ? "gemma4v" : "qwen3vl_merger", decoder));
  return ReadTowerSpec(config, config["image_processor"], decoder, max_tokens);
}

}  // namespace nibble::gguf
