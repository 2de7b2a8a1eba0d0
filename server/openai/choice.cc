#include "server/openai/choice.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "server/openai/json.h"
#include "server/parse/json_text.h"
#include "server/text/decoder.h"
#include "server/text/detokenizer.h"
#include "server/text/utf8.h"

namespace nibble::openai {
namespace {

const char* FinishReasonOf(const Delta& delta) {
  if (!delta.completion) return "null";
  if (delta.completion->reason == Completion::Reason::kLength) return R"("length")";
  if (delta.completion->reason == Completion::Reason::kToolCalls) return R"("tool_calls")";
  return R"("stop")";
}

std::string LogprobJson(float logprob) {
  if (!std::isfinite(logprob)) return "-9999.0";  // OpenAI's stand-in: JSON has no infinity.
  char digits[32];
  return {digits, std::to_chars(digits, std::end(digits), logprob).ptr};
}

// Names are also keys, so a part of a character is spelled out instead of replaced.
std::string TokenJson(TokenId token, const ServedModel& model) {
  const std::string_view piece = model.Piece(token);
  if (piece.empty()) return absl::StrCat(R"("token_id:)", token, R"(")");
  if (ValidUtf8Bytes(piece) == piece.size()) return AsJsonString(piece);
  std::string name = "bytes:";
  for (const unsigned char byte : piece) absl::StrAppendFormat(&name, R"(\x%02x)", byte);
  return AsJsonString(name);
}

int64_t CountCharacters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

class ChatChoice final : public Choice {
 public:
  ChatChoice(const Request& request, const ServedModel& model, int index)
      : request_(request), model_(model), index_(index) {}

  void Add(const Delta& delta) override {
    part_.content += delta.text;
    part_.reasoning += delta.reasoning;
    for (const ToolCall& call : delta.tool_calls) AppendItems(part_.calls, CallJson(call));
    for (const ScoredToken& score : delta.logprobs) AppendItems(part_.scores, ScoreJson(score));
    finish_reason_ = FinishReasonOf(delta);
  }

  std::string Take() override {
    const Part part = std::exchange(part_, {});
    std::string message = std::exchange(has_role_, true) ? "" : R"("role":"assistant",)";
    const bool has_content =
        !part.content.empty() || (part.reasoning.empty() && part.calls.empty());
    absl::StrAppend(&message, R"("content":)", has_content ? AsJsonString(part.content) : "null");
    if (!part.reasoning.empty()) {  // Clients differ in which name they read.
      const std::string text = AsJsonString(part.reasoning);
      absl::StrAppend(&message, R"(,"reasoning":)", text, R"(,"reasoning_content":)", text);
    }
    if (!part.calls.empty()) absl::StrAppend(&message, R"(,"tool_calls":[)", part.calls, "]");
    return absl::StrFormat(
        R"({"index":%d,"%s":{%s},"logprobs":%s,"finish_reason":%s})", index_,
        request_.stream ? "delta" : "message", message,
        request_.settings.logprobs ? absl::StrCat(R"({"content":[)", part.scores, "]}") : "null",
        finish_reason_);
  }

  int64_t bytes() const override {
    return part_.content.size() + 2 * part_.reasoning.size() + part_.calls.size() +
           part_.scores.size();
  }

 private:
  struct Part {
    std::string content, reasoning;
    std::string calls, scores;  // Items of JSON lists.
  };

  std::string CallJson(const ToolCall& call) {
    return absl::StrFormat(R"({%s"id":%s,"type":"function","function":{"name":%s,"arguments":%s}})",
                           request_.stream ? absl::StrCat(R"("index":)", calls_++, ",") : "",
                           AsJsonString(call.id), AsJsonString(call.name),
                           AsJsonString(call.arguments));
  }

  std::string ScoreMembers(TokenId token, float logprob) const {
    std::string bytes;
    for (const unsigned char byte : model_.Piece(token)) AppendItems(bytes, absl::StrCat(+byte));
    return absl::StrFormat(R"("token":%s,"logprob":%s,"bytes":[%s])", TokenJson(token, model_),
                           LogprobJson(logprob), bytes);
  }

  std::string ScoreJson(const ScoredToken& score) const {
    std::string top;
    for (const TokenScore& other : score.top) {
      AppendItems(top, absl::StrCat("{", ScoreMembers(other.token, other.logprob), "}"));
    }
    return absl::StrFormat(R"({%s,"top_logprobs":[%s]})", ScoreMembers(score.token, score.logprob),
                           top);
  }

  const Request& request_;
  const ServedModel& model_;
  const int index_;
  Part part_;
  const char* finish_reason_ = "null";
  bool has_role_ = false;
  int calls_ = 0;
};

class TextChoice final : public Choice {
 public:
  TextChoice(const Request& request, const ServedModel& model, int index)
      : request_(request), model_(model), index_(index) {}

  void Add(const Delta& delta) override {
    if (!delta.prompt_ids.empty()) AddPrompt(delta.prompt_ids);
    for (const ScoredToken& score : delta.prompt_logprobs) AddScore(score, prompt_);
    for (const ScoredToken& score : delta.logprobs) AddScore(score, output_);
    part_.text += delta.text;
    finish_reason_ = FinishReasonOf(delta);
  }

  std::string Take() override {
    const Part part = std::exchange(part_, {});
    const std::string logprobs = absl::StrFormat(
        R"({"tokens":[%s],"token_logprobs":[%s],"top_logprobs":[%s],"text_offset":[%s]})",
        part.tokens, part.logprobs, part.tops, part.offsets);
    return absl::StrFormat(R"({"index":%d,"text":%s,"logprobs":%s,"finish_reason":%s})", index_,
                           AsJsonString(part.text), request_.settings.logprobs ? logprobs : "null",
                           finish_reason_);
  }

  int64_t bytes() const override {
    return part_.text.size() + part_.tokens.size() + part_.logprobs.size() + part_.tops.size() +
           part_.offsets.size();
  }

 private:
  struct Part {
    std::string text;
    std::string tokens, logprobs, tops, offsets;  // Items of JSON lists.
  };
  // Where the next token of the prompt, or of the output, starts in the choice's text.
  struct Cursor {
    std::optional<Detokenizer> detokenizer;
    int64_t characters = 0;
    std::string_view rest;  // Of a prompt that was given as text.
  };

  void AddPrompt(std::span<const TokenId> ids) {
    if (model_.tokenizer) {
      prompt_.detokenizer.emplace(*model_.tokenizer, std::span<const TokenId>());
      output_.detokenizer.emplace(*model_.tokenizer, ids);
    }
    if (!request_.echo) return;
    part_.text = prompt_.rest = request_.prompts[index_ / request_.settings.n].text;
    if (part_.text.empty() && model_.tokenizer) part_.text = model_.tokenizer->Decode(ids);
    output_.characters = CountCharacters(part_.text);
    if (request_.settings.logprobs) AddToken(ids.front(), "null", "null", prompt_);
  }

  // The alternatives include the token itself. Of those with one name the best stays.
  void AddScore(const ScoredToken& score, Cursor& cursor) {
    std::vector<std::string> names;
    std::string top;
    const auto add = [&](TokenId token, float logprob) {
      std::string name = TokenJson(token, model_);
      if (std::ranges::count(names, name) > 0) return;
      AppendItems(top, absl::StrCat(name, ":", LogprobJson(logprob)));
      names.push_back(std::move(name));
    };
    for (const TokenScore& other : score.top) add(other.token, other.logprob);
    add(score.token, score.logprob);
    AddToken(score.token, LogprobJson(score.logprob), absl::StrCat("{", top, "}"), cursor);
  }

  void AddToken(TokenId token, std::string_view logprob, std::string_view top, Cursor& cursor) {
    AppendItems(part_.tokens, TokenJson(token, model_));
    AppendItems(part_.logprobs, logprob);
    AppendItems(part_.tops, top);
    AppendItems(part_.offsets, absl::StrCat(cursor.characters));
    if (cursor.detokenizer) Pass(token, cursor);
  }

  void Pass(TokenId token, Cursor& cursor) const {
    std::string text = cursor.detokenizer->Push(token);
    // A special token has text only where the prompt spells it, and some tokenizers add a space
    // after one.
    const bool special = model_.tokenizer->decoder().token(token).kind == Decoder::Kind::kSkipped;
    if (special && cursor.rest.starts_with(model_.Piece(token))) text = model_.Piece(token);
    if (text.starts_with(' ') && !cursor.rest.empty() && cursor.rest[0] != ' ') text.erase(0, 1);
    cursor.rest.remove_prefix(std::min(text.size(), cursor.rest.size()));
    cursor.characters += CountCharacters(text);
  }

  const Request& request_;
  const ServedModel& model_;
  const int index_;
  Part part_;
  Cursor prompt_, output_;
  const char* finish_reason_ = "null";
};

}  // namespace

std::unique_ptr<Choice> Choice::Make(const Request& request, const ServedModel& model, int index) {
  if (request.route == Route::kChat) return std::make_unique<ChatChoice>(request, model, index);
  return std::make_unique<TextChoice>(request, model, index);
}

}  // namespace nibble::openai
