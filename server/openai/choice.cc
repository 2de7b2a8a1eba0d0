#include "server/openai/choice.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "server/api/json_writer.h"
#include "server/text/decoder.h"
#include "server/text/detokenizer.h"
#include "server/text/utf8.h"

namespace nibble::openai {
namespace {

// Empty until the choice's last delta.
std::string_view FinishReasonOf(const Delta& delta) {
  if (!delta.completion) return "";
  if (delta.completion->reason == Completion::Reason::kLength) return "length";
  return delta.completion->reason == Completion::Reason::kToolCalls ? "tool_calls" : "stop";
}

// JSON has no infinity, for which OpenAI writes -9999.
float Finite(float logprob) { return std::isfinite(logprob) ? logprob : -9999; }

int64_t CountCharacters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

class ChatChoice final : public Choice {
 public:
  ChatChoice(const Request& request, const ServedModel& model, int index)
      : request_(request), model_(model), index_(index) {}

  void Add(const Delta& delta) override {
    part_.content += delta.text;
    if (request_.include_reasoning) part_.reasoning += delta.reasoning;
    if (request_.stream) {
      for (const ToolCallPiece& piece : delta.call_pieces) AddPiece(piece);
    } else {
      for (const ToolCall& call : delta.tool_calls) AddCall(call);
    }
    for (const ScoredToken& score : delta.logprobs) AddScore(score);
    finish_reason_ = FinishReasonOf(delta);
  }

  std::string Take() override {
    const Part part = std::exchange(part_, {});
    JsonWriter json;
    json.BeginObject().Key("index").Int(index_).Key(request_.stream ? "delta" : "message");
    WriteMessage(part, json);
    json.Key("logprobs");
    if (request_.settings.logprobs) {
      json.BeginObject().Key("content").ArrayOf(part.scores).Key("refusal").Null().EndObject();
    } else {
      json.Null();
    }
    return json.Key("finish_reason").StringOrNull(finish_reason_).EndObject().Take();
  }

  int64_t bytes() const override {
    return part_.content.size() + 2 * part_.reasoning.size() + part_.calls.size() +
           part_.scores.size();
  }

 private:
  struct Part {
    std::string content, reasoning;
    JsonWriter calls, scores;  // Items of lists.
  };

  void WriteMessage(const Part& part, JsonWriter& json) {
    json.BeginObject();
    if (!std::exchange(has_role_, true)) json.Key("role").String("assistant").Key("refusal").Null();
    if (part.reasoning.empty() && part.calls.empty()) {
      json.Key("content").String(part.content);
    } else {
      json.Key("content").StringOrNull(part.content);
    }
    if (!part.reasoning.empty()) {  // Clients differ in which name they read.
      json.Key("reasoning").String(part.reasoning).Key("reasoning_content").String(part.reasoning);
    }
    if (!part.calls.empty()) json.Key("tool_calls").ArrayOf(part.calls);
    json.EndObject();
  }

  void AddCall(const ToolCall& call) {
    JsonWriter& json = part_.calls;
    json.BeginObject().Key("id").String(call.id).Key("type").String("function");
    json.Key("function").BeginObject().Key("name").String(call.name);
    json.Key("arguments").String(call.arguments).EndObject().EndObject();
  }

  // Clients join every string of a call's pieces, so only the first has the id and the name.
  void AddPiece(const ToolCallPiece& piece) {
    JsonWriter& json = part_.calls;
    const bool is_first = !piece.name.empty();
    json.BeginObject().Key("index").Int(piece.index);
    if (is_first) json.Key("id").String(piece.id).Key("type").String("function");
    json.Key("function").BeginObject();
    if (is_first) json.Key("name").String(piece.name);
    json.Key("arguments").String(piece.arguments).EndObject().EndObject();
  }

  void AddScore(const ScoredToken& score) {
    BeginScore(score.token, score.logprob).Key("top_logprobs").BeginArray();
    for (const TokenScore& other : score.top) BeginScore(other.token, other.logprob).EndObject();
    part_.scores.EndArray().EndObject();
  }

  JsonWriter& BeginScore(TokenId token, float logprob) {
    JsonWriter& json = part_.scores;
    json.BeginObject().Key("token").String(TokenName(token, model_));
    json.Key("logprob").Float(Finite(logprob)).Key("bytes").BeginArray();
    for (const unsigned char byte : model_.Piece(token)) json.Int(byte);
    return json.EndArray();
  }

  const Request& request_;
  const ServedModel& model_;
  const int index_;
  Part part_;
  std::string_view finish_reason_;
  bool has_role_ = false;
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
    JsonWriter json;
    json.BeginObject().Key("index").Int(index_).Key("text").String(part.text).Key("logprobs");
    if (request_.settings.logprobs) {
      json.BeginObject().Key("tokens").ArrayOf(part.tokens);
      json.Key("token_logprobs").ArrayOf(part.logprobs).Key("top_logprobs").ArrayOf(part.tops);
      json.Key("text_offset").ArrayOf(part.offsets).EndObject();
    } else {
      json.Null();
    }
    return json.Key("finish_reason").StringOrNull(finish_reason_).EndObject().Take();
  }

  int64_t bytes() const override {
    return part_.text.size() + part_.tokens.size() + part_.logprobs.size() + part_.tops.size() +
           part_.offsets.size();
  }

 private:
  struct Part {
    std::string text;
    JsonWriter tokens, logprobs, tops, offsets;  // Items of lists.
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
    if (!request_.settings.logprobs) return;
    part_.logprobs.Null();
    part_.tops.Null();
    AddToken(ids.front(), prompt_);
  }

  // The alternatives include the token itself. Of those with one name the best stays.
  void AddScore(const ScoredToken& score, Cursor& cursor) {
    std::vector<std::string> names;
    const auto add = [&](TokenId token, float logprob) {
      std::string name = TokenName(token, model_);
      if (std::ranges::count(names, name) > 0) return;
      part_.tops.Key(name).Float(Finite(logprob));
      names.push_back(std::move(name));
    };
    part_.tops.BeginObject();
    for (const TokenScore& other : score.top) add(other.token, other.logprob);
    add(score.token, score.logprob);
    part_.tops.EndObject();
    part_.logprobs.Float(Finite(score.logprob));
    AddToken(score.token, cursor);
  }

  void AddToken(TokenId token, Cursor& cursor) {
    part_.tokens.String(TokenName(token, model_));
    part_.offsets.Int(cursor.characters);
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
  std::string_view finish_reason_;
};

}  // namespace

std::string TokenName(TokenId token, const ServedModel& model) {
  const std::string_view piece = model.Piece(token);
  if (piece.empty()) return absl::StrCat("token_id:", token);
  if (ValidUtf8Bytes(piece) == piece.size()) return std::string(piece);
  std::string name = "bytes:";
  for (const unsigned char byte : piece) absl::StrAppendFormat(&name, R"(\x%02x)", byte);
  return name;
}

std::unique_ptr<Choice> Choice::Make(const Request& request, const ServedModel& model, int index) {
  if (request.route == Route::kChat) return std::make_unique<ChatChoice>(request, model, index);
  return std::make_unique<TextChoice>(request, model, index);
}

}  // namespace nibble::openai
