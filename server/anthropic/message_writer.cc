#include "server/anthropic/message_writer.h"

#include <utility>

#include "server/anthropic/signature.h"
#include "server/parse/json_text.h"

namespace nibble::anthropic {
namespace {

std::string_view ErrorType(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 413:
      return "request_too_large";
    case 429:
      return "rate_limit_error";
    case 503:
      return "overloaded_error";
    default:
      return status < 500 ? "invalid_request_error" : "api_error";
  }
}

// The three counts of input add up to the prompt. Writes to the cache are not counted apart.
std::string UsageJson(const Usage& usage) {
  JsonWriter json;
  json.BeginObject().Key("input_tokens").Int(usage.prompt_tokens - usage.cached_tokens);
  json.Key("cache_read_input_tokens").Int(usage.cached_tokens);
  json.Key("cache_creation_input_tokens").Int(0).Key("output_tokens").Int(usage.generated_tokens);
  json.Key("output_tokens_details")
      .BeginObject()
      .Key("thinking_tokens")
      .Int(usage.reasoning_tokens);
  return json.EndObject().EndObject().Take();
}

std::string TextBlock(std::string_view text) {
  return JsonWriter()
      .BeginObject()
      .Key("type")
      .String("text")
      .Key("text")
      .String(text)
      .EndObject()
      .Take();
}

std::string ThinkingBlock(std::string_view text, std::string_view signature) {
  JsonWriter json;
  json.BeginObject().Key("type").String("thinking").Key("thinking").String(text);
  return json.Key("signature").String(signature).EndObject().Take();
}

std::string CallBlock(const ToolCall& call, std::string_view input) {
  JsonWriter json;
  json.BeginObject().Key("type").String("tool_use").Key("id").String(call.id);
  return json.Key("name").String(call.name).Key("input").Raw(input).EndObject().Take();
}

}  // namespace

std::string ErrorJson(const ApiError& error) {
  JsonWriter json;
  json.BeginObject().Key("type").String("error").Key("error").BeginObject();
  json.Key("type").String(ErrorType(error.status)).Key("message").String(error.message);
  return json.EndObject().EndObject().Take();
}

MessageWriter::MessageWriter(const Request& request, const ServedModel& model)
    : request_(request),
      model_name_(request.ModelName(model)),
      max_context_(model.backend->capacity().max_context) {}

std::string MessageWriter::Add(int, const Delta& delta, const Generation& from) {
  const Usage so_far = from.usage();
  if (!std::exchange(started_, true)) {
    const std::string message = Message(R"("stop_reason":null,"stop_sequence":null)",
                                        {so_far.prompt_tokens, so_far.cached_tokens});
    Emit("message_start", R"("message":)" + message);
  }
  AddText(Block::kThinking, delta.reasoning);
  AddText(Block::kText, delta.text);
  for (const ToolCall& call : delta.tool_calls) AddCall(call);
  if (delta.completion) completion_ = *delta.completion;
  return std::exchange(events_, "");
}

std::string MessageWriter::Finish() {
  // Clients read the first block even of an empty answer.
  if (block_count_ == 0 && open_ == Block::kNone) BeginText(Block::kText);
  EndText();
  const std::string_view reason = StopReason();
  JsonWriter json;
  json.Key("stop_reason").String(reason).Key("stop_sequence");
  const std::string stop =
      json.StringOrNull(reason == "stop_sequence" ? completion_.stop_string : "").Take();
  if (!request_.stream) return Message(stop, completion_.usage);
  Emit("message_delta",
       absl::StrCat(R"("delta":{)", stop, R"(},"usage":)", UsageJson(completion_.usage)));
  Emit("message_stop", "");
  return std::exchange(events_, "");
}

std::string MessageWriter::Fail(const ApiError& error) {
  return SseEvent("error", ErrorJson(error));
}

int64_t MessageWriter::held_bytes() const {
  return static_cast<int64_t>(blocks_.size() + open_text_.size());
}

void MessageWriter::BeginText(Block block) {
  EndText();
  open_ = block;
  EmitStart(block == Block::kText ? TextBlock("") : ThinkingBlock("", ""));
}

void MessageWriter::AddText(Block block, const std::string& text) {
  if (text.empty()) return;
  if (open_ != block) BeginText(block);
  const bool hidden = block == Block::kThinking && request_.hides_thinking;
  if (hidden || !request_.stream) open_text_ += text;
  if (block == Block::kText) return EmitDelta("text_delta", "text", text);
  // Even an empty delta shows a client that the model is at work.
  EmitDelta("thinking_delta", "thinking", hidden ? "" : text);
}

void MessageWriter::EndText() {
  const Block block = std::exchange(open_, Block::kNone);
  if (block == Block::kNone) return;
  const std::string text = std::exchange(open_text_, "");
  if (block == Block::kText) return EndBlock(TextBlock(text));
  const std::string signature = MakeSignature(request_.hides_thinking ? text : "");
  EmitDelta("signature_delta", "signature", signature);
  EndBlock(ThinkingBlock(request_.hides_thinking ? "" : text, signature));
}

void MessageWriter::AddCall(const ToolCall& call) {
  EndText();
  EmitStart(CallBlock(call, "{}"));
  EmitDelta("input_json_delta", "partial_json", call.arguments);
  EndBlock(CallBlock(call, call.arguments));
}

void MessageWriter::EndBlock(std::string_view block) {
  if (!request_.stream) blocks_.Raw(block);
  Emit("content_block_stop", absl::StrCat(R"("index":)", block_count_++));
}

void MessageWriter::Emit(std::string_view type, std::string_view members) {
  if (!request_.stream) return;
  events_ += SseEvent(type, absl::StrCat(R"({"type":")", Text(type), members.empty() ? "\"" : "\",",
                                         Text(members), "}"));
}

void MessageWriter::EmitStart(std::string_view block) {
  Emit("content_block_start",
       absl::StrCat(R"("index":)", block_count_, R"(,"content_block":)", Text(block)));
}

void MessageWriter::EmitDelta(std::string_view type, std::string_view key, std::string_view text) {
  if (!request_.stream) return;
  Emit("content_block_delta",
       absl::StrCat(R"("index":)", block_count_, R"(,"delta":{"type":")", Text(type), R"(",")",
                    Text(key), R"(":)", AsJsonString(text), "}"));
}

std::string MessageWriter::Message(std::string_view stop, const Usage& usage) const {
  JsonWriter json;
  json.BeginObject().Key("id").String("msg_" + request_.settings.request_id);
  json.Key("type")
      .String("message")
      .Key("role")
      .String("assistant")
      .Key("model")
      .String(model_name_);
  json.Key("content").ArrayOf(blocks_).Raw(stop);
  return json.Key("usage").Raw(UsageJson(usage)).EndObject().Take();
}

std::string_view MessageWriter::StopReason() const {
  using Reason = Completion::Reason;
  if (completion_.reason == Reason::kToolCalls) return "tool_use";
  if (!completion_.stop_string.empty()) return "stop_sequence";
  if (completion_.reason != Reason::kLength) return "end_turn";
  const Usage& usage = completion_.usage;
  const bool filled_context = usage.prompt_tokens + usage.generated_tokens >= max_context_ &&
                              usage.generated_tokens != request_.settings.max_tokens;
  return filled_context ? "model_context_window_exceeded" : "max_tokens";
}

}  // namespace nibble::anthropic
