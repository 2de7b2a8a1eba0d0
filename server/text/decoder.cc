#include "server/text/decoder.h"

#include <optional>
#include <utility>

#include "base/json_file.h"
#include "server/text/spelling.h"
#include "server/text/steps.h"
#include "server/text/utf8.h"

namespace nibble {
namespace {

// The steps that can be applied to each token apart, which streaming needs.
struct Rules {
  std::optional<Replacement> replacement;
  bool first_token_drops_markers = false;
  bool byte_level = false;
  bool byte_fallback = false;
  bool strips_leading_space = false;
};

absl::StatusOr<bool> ReadStrip(const JsonNode& step) {
  ASSIGN_OR_RETURN(const std::string content, step["content"].Get<std::string>());
  ASSIGN_OR_RETURN(const int start, step["start"].Get<int>());
  ASSIGN_OR_RETURN(const int stop, step["stop"].Get<int>());
  if (content != " " || (start != 0 && start != 1) || stop != 0) {
    return step.Error("is a Strip of more than one leading space, which is not supported");
  }
  return start == 1;
}

absl::StatusOr<Rules> ReadRules(const JsonNode& stage) {
  if (!stage.present()) return stage.Error("is missing, so tokens cannot be turned into text");
  ASSIGN_OR_RETURN(const std::vector<StageStep> steps, ReadSteps(stage, "decoders"));
  auto next = steps.begin();
  const auto take = [&](std::string_view type) {
    return next != steps.end() && next->type == type ? &(next++)->node : nullptr;
  };

  Rules rules;
  if (const JsonNode* replace = take("Replace")) {
    ASSIGN_OR_RETURN(rules.replacement, Replacement::Read(*replace));
  } else if (const JsonNode* step = take("Metaspace")) {
    ASSIGN_OR_RETURN(const Metaspace metaspace, Metaspace::Read(*step));
    rules.replacement = {metaspace.marker, " "};
    rules.first_token_drops_markers = metaspace.prepend != Metaspace::Prepend::kNever;
  }
  rules.byte_level = take("ByteLevel") != nullptr;
  rules.byte_fallback = !rules.byte_level && take("ByteFallback") != nullptr;
  // Until the tokens are fused, Strip would act on each of them.
  const bool fused = take("Fuse") != nullptr || rules.byte_level;
  if (const JsonNode* strip = fused ? take("Strip") : nullptr) {
    ASSIGN_OR_RETURN(rules.strips_leading_space, ReadStrip(*strip));
  }
  if (next != steps.end()) {
    return next->Unsupported(
        "Replace or Metaspace, ByteLevel or ByteFallback, Fuse, Strip after Fuse, in that order");
  }
  return rules;
}

void Apply(const Rules& rules, Decoder::Token& token) {
  if (rules.replacement) token.bytes = rules.replacement->Apply(token.bytes);
  if (rules.byte_level) {
    if (std::optional<std::string> bytes = FromByteLevel(token.bytes)) token.bytes = *bytes;
  } else if (rules.byte_fallback) {
    if (const std::optional<uint8_t> byte = FromByteToken(token.bytes)) {
      token = {std::string(1, *byte), Decoder::Kind::kByte};
    }
  }
}

// Moves a run of <0xNN> tokens to `bytes`. One invalid byte spoils the whole run.
void EndByteRun(std::string& run, std::string& bytes) {
  if (ValidUtf8Bytes(run) == run.size()) {
    bytes += run;
  } else {
    for (size_t i = 0; i < run.size(); ++i) bytes += kReplacementCharacter;
  }
  run.clear();
}

}  // namespace

absl::StatusOr<Decoder> Decoder::Read(const JsonNode& stage, std::vector<Token> tokens) {
  ASSIGN_OR_RETURN(const Rules rules, ReadRules(stage));
  Decoder decoder;
  decoder.strips_leading_space_ = rules.strips_leading_space;
  if (rules.first_token_drops_markers) {
    Rules at_start = rules;
    at_start.replacement->to = "";
    for (Token token : tokens) {
      Apply(at_start, token);
      decoder.bytes_at_start_.push_back(std::move(token.bytes));
    }
  }
  for (Token& token : tokens) {
    if (token.kind != Kind::kSkipped) Apply(rules, token);
  }
  decoder.tokens_ = std::move(tokens);
  return decoder;
}

const Decoder::Token& Decoder::token(int32_t id) const {
  static const Token* const kWithoutText = new Token;
  return id >= 0 && id < size() ? tokens_[id] : *kWithoutText;
}

std::string_view Decoder::BytesAtStart(int32_t id) const {
  std::string_view bytes = bytes_at_start_.empty() ? tokens_[id].bytes : bytes_at_start_[id];
  if (strips_leading_space_ && bytes.starts_with(' ')) bytes.remove_prefix(1);
  return bytes;
}

std::string Decoder::Decode(std::span<const int32_t> ids) const {
  std::string bytes;
  std::string byte_run;
  bool at_start = true;
  for (const int32_t id : ids) {
    const Token& next = token(id);
    if (next.kind == Kind::kSkipped) continue;
    if (next.kind == Kind::kByte) {
      byte_run += next.bytes;
    } else {
      EndByteRun(byte_run, bytes);
      bytes += at_start && !bytes_at_start_.empty() ? bytes_at_start_[id] : next.bytes;
    }
    at_start = false;
  }
  EndByteRun(byte_run, bytes);

  std::string text;
  if (!AppendRepaired(bytes, text).empty()) text += kReplacementCharacter;
  if (strips_leading_space_ && text.starts_with(' ')) text.erase(0, 1);
  return text;
}

}  // namespace nibble
