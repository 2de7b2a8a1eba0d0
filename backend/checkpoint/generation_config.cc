#include "backend/checkpoint/generation_config.h"

#include <cfloat>
#include <nlohmann/json.hpp>
#include <set>

#include "backend/checkpoint/checkpoint.h"
#include "base/json_file.h"

namespace nibble {
namespace {

// `node` is an id or a list of them.
absl::Status AddTokens(const JsonNode& node, std::set<int32_t>& tokens) {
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

// `known` and the ids at `node` together, sorted.
absl::StatusOr<std::vector<int32_t>> WithTokens(const std::vector<int32_t>& known,
                                                const JsonNode& node) {
  std::set<int32_t> tokens(known.begin(), known.end());
  RETURN_IF_ERROR(AddTokens(node, tokens));
  return std::vector<int32_t>(tokens.begin(), tokens.end());
}

// A key is ignored unless nibble applies it, it cannot change an answer, or it has the value that
// turns it off. Old releases of transformers saved every key, with those values.
absl::StatusOr<std::vector<std::string>> IgnoredKeys(const JsonNode& file) {
  static const std::set<std::string_view> kAppliedOrHarmless = {"begin_suppress_tokens",
                                                                "bos_token_id",
                                                                "cache_config",
                                                                "cache_implementation",
                                                                "compile_config",
                                                                "decoder_start_token_id",
                                                                "disable_compile",
                                                                "do_sample",
                                                                "early_stopping",
                                                                "eos_token_id",
                                                                "frequency_penalty",
                                                                "length_penalty",
                                                                "low_memory",
                                                                "min_p",
                                                                "num_return_sequences",
                                                                "pad_token_id",
                                                                "prefill_chunk_size",
                                                                "presence_penalty",
                                                                "repetition_penalty",
                                                                "return_dict_in_generate",
                                                                "suppress_tokens",
                                                                "temperature",
                                                                "top_k",
                                                                "top_p",
                                                                "transformers_version",
                                                                "trust_remote_code",
                                                                "use_cache"};
  static const std::set<std::string_view> kOffAtOne = {
      "encoder_repetition_penalty", "guidance_scale", "num_beam_groups", "num_beams", "typical_p"};
  ASSIGN_OR_RETURN(const auto members, file.Members());
  std::vector<std::string> ignored;
  for (const auto& [key, node] : members) {
    if (kAppliedOrHarmless.contains(key) || key.starts_with('_') || key.starts_with("output_") ||
        key.find("assistant") != std::string::npos) {
      continue;
    }
    const nlohmann::json& value = node.raw();
    const bool is_off =
        value.empty() || value == false || value == (kOffAtOne.contains(key) ? 1 : 0);
    if (!is_off) ignored.push_back(key);
  }
  return ignored;
}

// `base` gives the lists of tokens to which the file adds.
absl::StatusOr<GenerationConfig> Read(const JsonNode& file, const GenerationConfig& base) {
  GenerationConfig config;
  ASSIGN_OR_RETURN(config.eos_tokens, WithTokens(base.eos_tokens, file["eos_token_id"]));
  ASSIGN_OR_RETURN(config.suppress_tokens,
                   WithTokens(base.suppress_tokens, file["suppress_tokens"]));
  ASSIGN_OR_RETURN(config.begin_suppress_tokens,
                   WithTokens(base.begin_suppress_tokens, file["begin_suppress_tokens"]));
  ASSIGN_OR_RETURN(config.ignored_keys, IgnoredKeys(file));
  ASSIGN_OR_RETURN(config.presence_penalty, ReadSetting(file["presence_penalty"], -2, 2));
  ASSIGN_OR_RETURN(config.frequency_penalty, ReadSetting(file["frequency_penalty"], -2, 2));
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

absl::StatusOr<GenerationConfig> LoadGenerationConfig(const Checkpoint& checkpoint) {
  ASSIGN_OR_RETURN(const JsonNode model, checkpoint.Config());
  ASSIGN_OR_RETURN(const JsonNode file, checkpoint.GenerationDefaults());
  std::set<int32_t> eos_tokens;
  for (const JsonNode& source : {model, model["text_config"]}) {
    RETURN_IF_ERROR(AddTokens(source["eos_token_id"], eos_tokens));
  }
  return Read(file, {.eos_tokens = {eos_tokens.begin(), eos_tokens.end()}});
}

absl::StatusOr<GenerationConfig> LoadGenerationConfig(const Checkpoint& adapter,
                                                      const GenerationConfig& base) {
  ASSIGN_OR_RETURN(const JsonNode file, adapter.GenerationDefaults());
  if (!file.present()) return base;
  return Read(file, base);
}

}  // namespace nibble
