#include "backend/checkpoint/gguf/gguf_checkpoint.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <type_traits>

#include "backend/checkpoint/config_overrides.h"
#include "backend/checkpoint/gguf/config.h"
#include "backend/checkpoint/gguf/files.h"
#include "backend/checkpoint/gguf/tokenizer.h"
#include "backend/checkpoint/gguf/tower.h"
#include "backend/checkpoint/gguf/vocabulary.h"
#include "backend/checkpoint/gguf/weights.h"

namespace nibble {
namespace {

using gguf::Files;
using gguf::Vocabulary;

// The keys under general.sampling, with their names in generation_config.json. The last two are
// passed on only to be reported as not applied.
constexpr std::pair<const char*, const char*> kSamplingKeys[] = {
    {"temp", "temperature"},
    {"top_k", "top_k"},
    {"top_p", "top_p"},
    {"min_p", "min_p"},
    {"penalty_repeat", "repetition_penalty"},
    {"mirostat", "mirostat"},
    {"xtc_probability", "xtc_probability"}};

// The file is mapped only while `read` runs. If it changes meanwhile, that is the error.
template <class Read>
std::invoke_result_t<Read, const Files&> ReadFrom(const std::filesystem::path& path, Read read) {
  ASSIGN_OR_RETURN(const Files files, Files::Open(path));
  auto result = read(files);
  RETURN_IF_ERROR(files.CheckUnchanged());
  return result;
}

absl::StatusOr<JsonNode> ReadGenerationDefaults(const Files& files) {
  ASSIGN_OR_RETURN(const Vocabulary vocabulary, Vocabulary::Read(files));
  gguf::Keys keys = files.KeysUnder("");
  nlohmann::json defaults = {{"eos_token_id", vocabulary.stop_tokens},
                             {"suppress_tokens", keys.Numbers("tokenizer.ggml.suppress_tokens")}};
  for (const auto& [key, name] : kSamplingKeys) {
    const std::optional<double> value = keys.Number(absl::StrCat("general.sampling.", key));
    if (value) defaults[name] = *value;
  }
  RETURN_IF_ERROR(keys.status());
  return JsonNode::Parse(defaults.dump(), "the sampling defaults of " + files.name());
}

// llama.cpp begins a chat with the tokenizer's BOS whatever the template says, so some exporters
// take it out of the template. This puts it back.
absl::Status RestoreBos(const Files& files, TemplateSources& sources) {
  ASSIGN_OR_RETURN(const Vocabulary vocabulary, Vocabulary::Read(files));
  gguf::Keys keys = files.KeysUnder(gguf::kTokenizerKeys);
  const auto bos = vocabulary.named.find("bos_token");
  if (bos == vocabulary.named.end() || !gguf::AddsBos(keys, vocabulary)) return keys.status();
  const auto restore = [&](std::string& text) {
    if (text.find("bos_token") == std::string::npos &&
        text.find(vocabulary.tokens[bos->second].spelling) == std::string::npos) {
      text.insert(0, "{{ bos_token }}");
    }
  };
  restore(sources.usual.text);
  if (sources.with_tools) restore(sources.with_tools->text);
  return keys.status();
}

absl::StatusOr<TemplateSources> ReadTemplateKeys(const Files& files) {
  gguf::Keys keys = files.KeysUnder("");
  const auto read = [&](const char* key) -> std::optional<TemplateSource> {
    const std::string_view text = keys.String(key).value_or("");
    if (text.empty()) return std::nullopt;
    const std::string file = std::filesystem::path(files.name()).filename();
    return TemplateSource{absl::StrCat(file, ": ", key), std::string(text)};
  };
  const std::optional<TemplateSource> usual = read("tokenizer.chat_template");
  const std::optional<TemplateSource> with_tools = read("tokenizer.chat_template.tool_use");
  RETURN_IF_ERROR(keys.status());
  if (!usual) return absl::NotFoundError("the model has no chat template");
  TemplateSources sources{*usual, with_tools};
  RETURN_IF_ERROR(RestoreBos(files, sources));
  return sources;
}

absl::StatusOr<std::map<std::string, std::string>> ReadSpecialTokens(const Files& files) {
  ASSIGN_OR_RETURN(const Vocabulary vocabulary, Vocabulary::Read(files));
  std::map<std::string, std::string> spellings;
  for (const auto& [name, id] : vocabulary.named) spellings[name] = vocabulary.tokens[id].spelling;
  return spellings;
}

absl::Status CheckTypes(const Files& files) {
  for (const auto& [name, tensor] : files.tensors()) RETURN_IF_ERROR(tensor.CheckType());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<JsonNode> GgufCheckpoint::Config() const {
  absl::StatusOr<JsonNode> config = ReadFrom(source_.path, gguf::TranslateConfig);
  if (!config.ok() || source_.config_overrides.empty()) return config;
  return WithOverrides(*config, source_.config_overrides, gguf::ConfigName(name()));
}

absl::StatusOr<JsonNode> GgufCheckpoint::GenerationDefaults() const {
  return ReadFrom(source_.path, ReadGenerationDefaults);
}

absl::Status GgufCheckpoint::CheckQuantization() const {
  return ReadFrom(source_.path, CheckTypes);
}

absl::StatusOr<std::unique_ptr<Weights>> GgufCheckpoint::OpenWeights(
    const ModelSpec& model, MatrixSource::Quantize quantize) const {
  ASSIGN_OR_RETURN(Files files, Files::Open(source_.path));
  return gguf::OpenWeights(std::move(files), model, quantize, headers_only_);
}

absl::StatusOr<std::unique_ptr<DrafterWeights>> GgufCheckpoint::OpenDrafterWeights(
    const DrafterSpec& drafter) const {
  ASSIGN_OR_RETURN(Files files, Files::Open(source_.path));
  return gguf::OpenMtp(std::move(files), drafter);
}

absl::StatusOr<TowerSource> GgufCheckpoint::OpenTower(const ModelSpec& model,
                                                      const ImageOptions& options,
                                                      bool random) const {
  ASSIGN_OR_RETURN(TowerSource tower, gguf::OpenTower(source_.path, model, options));
  if (random) tower.weights = RandomTowerWeights();
  return tower;
}

absl::StatusOr<TokenizerFiles> GgufCheckpoint::TokenizerDocuments() const {
  return ReadFrom(source_.path, gguf::TranslateTokenizer);
}

absl::StatusOr<TemplateSources> GgufCheckpoint::Templates() const {
  return ReadFrom(source_.path, ReadTemplateKeys);
}

absl::StatusOr<std::map<std::string, std::string>> GgufCheckpoint::SpecialTokens() const {
  return ReadFrom(source_.path, ReadSpecialTokens);
}

}  // namespace nibble
