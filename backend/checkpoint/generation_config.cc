#include "backend/checkpoint/generation_config.h"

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

template <class T>
absl::Status ReadSetting(const JsonNode& node, const SamplingField<T>& field,
                         std::optional<T>& setting) {
  // A float is read as a double, so that a value which no float can hold is refused.
  using Read = std::conditional_t<std::is_integral_v<T>, T, double>;
  ASSIGN_OR_RETURN(std::optional<Read> value, node.GetOptional<Read>());
  if (!value) return absl::OkStatus();
  if (field.name == "top_p" && value == 0) value = field.least;  // Both keep the best token alone.
  if (!(*value >= field.least && *value <= field.most)) {
    return node.Error("must be from ", field.least, " to ", field.most, ", but is ", *value);
  }
  setting = static_cast<T>(*value);
  return absl::OkStatus();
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
  static const std::set<std::string_view> kAppliedOrHarmless = {
      "begin_suppress_tokens", "bos_token_id",
      "cache_config",          "cache_implementation",
      "compile_config",        "decoder_start_token_id",
      "disable_compile",       "do_sample",
      "early_stopping",        "eos_token_id",
      "length_penalty",        "low_memory",
      "num_return_sequences",  "pad_token_id",
      "prefill_chunk_size",    "return_dict_in_generate",
      "suppress_tokens",       "transformers_version",
      "trust_remote_code",     "use_cache"};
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
    // Token 0 is a token like any other.
    const bool is_off = key.ends_with("_token_id") ? value.is_null()
                                                   : value.empty() || value == false ||
                                                         value == (kOffAtOne.contains(key) ? 1 : 0);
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
  absl::Status status;
  ForEachSamplingField([&](const auto& field, auto member) {
    status.Update(ReadSetting(file[field.name], field, member(config.sampling)));
    std::erase(config.ignored_keys, field.name);
  });
  RETURN_IF_ERROR(status);
  if (config.sampling.top_k == -1) config.sampling.top_k = 0;
  ASSIGN_OR_RETURN(const bool sample, file["do_sample"].GetOr(true));
  if (!sample) config.sampling.temperature = 0;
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
