#include "backend/checkpoint/gguf/vocabulary.h"

#include <algorithm>
#include <utility>

namespace nibble::gguf {
namespace {

using Kind = Vocabulary::Kind;

constexpr std::pair<const char*, const char*> kNamedTokens[] = {
    {"bos_token", "bos_token_id"},       {"eos_token", "eos_token_id"},
    {"unk_token", "unknown_token_id"},   {"pad_token", "padding_token_id"},
    {"sep_token", "seperator_token_id"}, {"mask_token", "mask_token_id"}};

// The converter keeps one id of generation_config.json's list, so the others go by their spellings.
constexpr std::string_view kStopSpellings[] = {
    "<|end_of_text|>", "<|eot_id|>",    "<|eom_id|>",                      // Llama 3
    "<|endoftext|>",   "<|im_end|>",                                       // Qwen
    "<eos>",           "<end_of_turn>", "<turn|>",    "<|tool_response>",  // Gemma
    "<|return|>",      "<|call|>",                                         // gpt-oss
    "<|eot|>",                                                             // Muse Glimmer
};

Kind CorrectedKind(const Vocabulary::Token& token, size_t id, bool is_gemma4) {
  const std::string_view spelling = token.spelling;
  if (spelling.empty()) return Kind::kUnused;
  if (token.kind != Kind::kAdded) return token.kind;
  // Old converters gave this kind to the ids that only pad the embedding.
  if (spelling == absl::StrCat("[PAD", id, "]")) return Kind::kUnused;
  // The converter demotes Gemma 4's markers of tools and thoughts, so that llama.cpp prints them.
  const bool is_marker = spelling.starts_with("<|") || spelling.ends_with("|>");
  return is_gemma4 && is_marker ? Kind::kSpecial : Kind::kAdded;
}

}  // namespace

absl::StatusOr<Vocabulary> Vocabulary::Read(const Files& files) {
  Keys keys = files.KeysUnder(kTokenizerKeys);
  const std::vector<std::string_view> spellings = keys.Strings("tokens");
  std::vector<double> kinds = keys.Numbers("token_type");
  if (!keys.Has("token_type")) kinds.assign(spellings.size(), 1);
  if (kinds.size() != spellings.size()) {
    keys.Fail("token_type", "has ", kinds.size(), " items for ", spellings.size(), " tokens");
  }
  const bool is_gemma4 = keys.String("model") == "gemma4";
  RETURN_IF_ERROR(keys.status());
  Vocabulary vocabulary;
  if (spellings.empty()) return vocabulary;

  for (size_t id = 0; id < spellings.size(); ++id) {
    if (kinds[id] < 1 || kinds[id] > static_cast<int>(Kind::kByte)) {
      keys.Fail("token_type", "gives token ", id, " the unknown type ", kinds[id]);
      break;
    }
    Token& token = vocabulary.tokens.emplace_back(
        Token{spellings[id], static_cast<Kind>(static_cast<int>(kinds[id]))});
    token.kind = CorrectedKind(token, id, is_gemma4);
    if (token.is_added() && std::ranges::count(kStopSpellings, token.spelling) > 0) {
      vocabulary.stop_tokens.push_back(static_cast<int32_t>(id));
    }
  }
  const auto read_id = [&](const char* key) -> std::optional<int> {
    // Some writers give -1, signed or not, for none.
    const std::optional<double> id = keys.Number(key);
    if (id == -1 || id == UINT32_MAX) return std::nullopt;
    return keys.Integer(key, 0, static_cast<int>(spellings.size()) - 1);
  };
  for (const auto& [name, key] : kNamedTokens) {
    if (const std::optional<int> id = read_id(key)) vocabulary.named[name] = *id;
  }
  for (const char* key : {"eos_token_id", "eot_token_id", "eom_token_id"}) {
    if (const std::optional<int> id = read_id(key)) vocabulary.stop_tokens.push_back(*id);
  }
  RETURN_IF_ERROR(keys.status());
  return vocabulary;
}

}  // namespace nibble::gguf
