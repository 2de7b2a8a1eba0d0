#include "backend/checkpoint/config_overrides.h"

#include <nlohmann/json.hpp>

namespace nibble {
namespace {

using nlohmann::json;

bool Sets(const json& object, const char* key) {
  return object.contains(key) && !object[key].empty();
}

// transformers has two spellings for RoPE, and a config is read by the one that wins.
absl::Status CheckRopeTakesEffect(const json& patch, const json& decoder) {
  if (Sets(patch, "rope_parameters") && Sets(decoder, "rope_scaling")) {
    return Invalid("rope_scaling wins over rope_parameters; change it, or set it to null");
  }
  if (!Sets(decoder, "rope_parameters")) return absl::OkStatus();
  const json& newer = decoder["rope_parameters"];
  const auto has_theta = [&](const char* layers) {
    return Sets(newer, layers) && Sets(newer[layers], "rope_theta");
  };
  const bool hides_theta = Sets(patch, "rope_theta") && !Sets(decoder, "rope_scaling") &&
                           (Sets(newer, "rope_theta") || has_theta("full_attention"));
  const bool hides_local = Sets(patch, "rope_local_base_freq") && has_theta("sliding_attention");
  if (!hides_theta && !hides_local) return absl::OkStatus();
  return Invalid("the rope_theta inside rope_parameters wins over ",
                 hides_theta ? "rope_theta" : "rope_local_base_freq", "; change that one");
}

}  // namespace

absl::StatusOr<JsonNode> WithOverrides(const JsonNode& config, const std::string& patch,
                                       const std::string& file) {
  ASSIGN_OR_RETURN(const JsonNode overrides, JsonNode::Parse(patch, "--config-overrides"));
  json changed = config.raw();
  json& decoder = config["text_config"].is_object() ? changed["text_config"] : changed;
  json of_decoder = json::object();
  for (const auto& [key, value] : overrides.raw().items()) {
    if (key == "text_config") continue;
    // These describe the whole checkpoint. Any other key may be at both levels.
    const bool is_outer =
        key == "architectures" || key == "model_type" || key == "quantization_config";
    if (is_outer || config.Has(key)) changed.merge_patch({{key, value}});
    if (!is_outer && (decoder.contains(key) || !config.Has(key))) of_decoder[key] = value;
  }
  decoder.merge_patch(of_decoder);
  if (const JsonNode inner = overrides["text_config"]; inner.present()) {
    RETURN_IF_ERROR(inner.Members().status());
    decoder.merge_patch(inner.raw());
    of_decoder.update(inner.raw());
  }
  const std::string name = file + " with --config-overrides";
  RETURN_IF_ERROR(InContext(name, CheckRopeTakesEffect(of_decoder, decoder)));
  return JsonNode::Parse(changed.dump(), name);
}

}  // namespace nibble
