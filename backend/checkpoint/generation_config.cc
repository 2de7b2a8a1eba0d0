#include "backend/checkpoint/generation_config.h"

#include <cfloat>
#include <set>

#include "backend/model/config.h"
#include "base/json_file.h"

namespace nibble {
namespace {

// `node` is an id or a list of them.
absl::Status AddEosTokens(const JsonNode& node, std::set<int32_t>& tokens) {
  std::vector<JsonNode> ids = {node};
  if (node.is_array()) {
    ASSIGN_OR_RETURN(ids, node.Items());
  }
  for (const JsonNode& id : ids) {
    // Some configs write -1 for none.
    ASSIGN_OR_RETURN(const int token, id.GetOr(-1));
    if (token >= 0) tokens.insert(token);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<float>> ReadSetting(const JsonNode& node, float least, float most) {
  ASSIGN_OR_RETURN(const std::optional<double> value, node.GetOptional<double>());
  if (!value) return std::optional<float>();
  if (!(*value >= least && *value <= most)) {
    return node.Error("must be from ", least, " to ", most, ", but is ", *value);
  }
  return std::optional(static_cast<float>(*value));
}

constexpr char kFile[] = "generation_config.json";

absl::StatusOr<GenerationConfig> Read(const JsonNode& file, std::set<int32_t> eos_tokens) {
  RETURN_IF_ERROR(AddEosTokens(file["eos_token_id"], eos_tokens));

  GenerationConfig config{.eos_tokens = {eos_tokens.begin(), eos_tokens.end()}};
  ASSIGN_OR_RETURN(config.temperature, ReadSetting(file["temperature"], 0, FLT_MAX));
  ASSIGN_OR_RETURN(config.top_p, ReadSetting(file["top_p"], 0, 1));
  ASSIGN_OR_RETURN(config.min_p, ReadSetting(file["min_p"], 0, 1));
  ASSIGN_OR_RETURN(config.repetition_penalty,
                   ReadSetting(file["repetition_penalty"], FLT_MIN, FLT_MAX));
  ASSIGN_OR_RETURN(config.top_k, file["top_k"].GetOptional<int>());
  if (config.top_k == -1) config.top_k = 0;
  if (config.top_k.value_or(0) < 0) {
    return file["top_k"].Error("must be at least 0, but is ", *config.top_k);
  }
  if (config.top_p == 0.0f) config.top_p = FLT_MIN;  // Both keep the likeliest token alone.
  ASSIGN_OR_RETURN(const bool sample, file["do_sample"].GetOr(true));
  if (!sample) config.temperature = 0;
  return config;
}

}  // namespace

absl::StatusOr<GenerationConfig> LoadGenerationConfig(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const JsonNode model, ReadModelConfig(folder));
  ASSIGN_OR_RETURN(const JsonNode file, JsonNode::ReadIfExists(folder / kFile));
  std::set<int32_t> eos_tokens;
  for (const JsonNode& source : {model, model["text_config"]}) {
    RETURN_IF_ERROR(AddEosTokens(source["eos_token_id"], eos_tokens));
  }
  return Read(file, std::move(eos_tokens));
}

absl::StatusOr<GenerationConfig> LoadGenerationConfig(const std::filesystem::path& adapter,
                                                      const GenerationConfig& base) {
  ASSIGN_OR_RETURN(const JsonNode file, JsonNode::ReadIfExists(adapter / kFile));
  if (!file.present()) return base;
  return Read(file, {base.eos_tokens.begin(), base.eos_tokens.end()});
}

}  // namespace nibble
