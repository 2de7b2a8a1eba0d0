#include "server/openai/response_writer.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "server/api/transcript.h"
#include "server/generation/random.h"
#include "server/parse/json_text.h"

namespace nibble::openai {
namespace {

constexpr char kNoOutcome[] = R"("error":null,"incomplete_details":null,"usage":null)";

void WriteUsage(const Usage& usage, JsonWriter& json) {
  json.BeginObject().Key("input_tokens").Int(usage.prompt_tokens);
  json.Key("input_tokens_details").BeginObject().Key("cached_tokens").Int(usage.cached_tokens);
  // This counts the tokens that OpenAI bills as writes, and here none are.
  json.Key("cache_write_tokens").Int(0).EndObject();
  json.Key("output_tokens").Int(usage.generated_tokens).Key("output_tokens_details").BeginObject();
  json.Key("reasoning_tokens").Int(usage.reasoning_tokens).EndObject();
  json.Key("total_tokens").Int(usage.prompt_tokens + usage.generated_tokens).EndObject();
}

}  // namespace

struct ResponseObjectWriter::TextKind {
  std::string_view id_prefix, part_type, delta_event, done_event;
  // The constant members of the item, of its part, and of its events.
  std::string_view of_item, of_part, of_event;
};

const ResponseObjectWriter::TextKind ResponseObjectWriter::kMessage{
    .id_prefix = "msg_",
    .part_type = "output_text",
    .delta_event = "response.output_text.delta",
    .done_event = "response.output_text.done",
    .of_item = R"("type":"message","role":"assistant")",
    .of_part = R"("annotations":[],"logprobs":[])",
    .of_event = R"("logprobs":[])"};
const ResponseObjectWriter::TextKind ResponseObjectWriter::kReasoning{
    .id_prefix = "rs_",
    .part_type = "reasoning_text",
    .delta_event = "response.reasoning_text.delta",
    .done_event = "response.reasoning_text.done",
    .of_item = R"("type":"reasoning","summary":[])"};

// The id has bits of its own, since the log's id must not be enough to continue a conversation.
ResponseObjectWriter::ResponseObjectWriter(ResponseRequest& request, const ServedModel& model)
    : request_(request),
      model_name_(request.ModelName(model)),
      id_(absl::StrFormat("resp_%016x%s", RandomBits(), request.settings.request_id)) {}

std::string ResponseObjectWriter::Add(int, const Delta& delta, const Generation&) {
  Begin();
  AddText(kReasoning, delta.reasoning);
  AddText(kMessage, delta.text);
  for (const ToolCall& call : delta.tool_calls) AddCall(call);
  if (delta.completion) completion_ = *delta.completion;
  return std::exchange(events_, "");
}

std::string ResponseObjectWriter::Finish() {
  const bool cut_off = completion_.reason == Completion::Reason::kLength;
  const char* status = cut_off ? "incomplete" : "completed";
  // Clients look for a message even in an empty answer.
  if (item_count_ == 0 && open_kind_ == nullptr) BeginText(kMessage);
  EndText(status);
  if (request_.store != nullptr) {
    request_.history.push_back(std::move(answer_));
    if (!request_.store->Put(request_.settings.caller, id_, std::move(request_.history))) {
      request_.store = nullptr;
    }
  }
  JsonWriter outcome;
  outcome.Key("error").Null().Key("incomplete_details");
  outcome.Raw(cut_off ? R"({"reason":"max_output_tokens"})" : "null");
  WriteUsage(completion_.usage, outcome.Key("usage"));
  if (!cut_off) outcome.Key("completed_at").Int(std::time(nullptr));
  std::string response = Response(status, outcome.Take());
  if (!request_.stream) return response;
  Emit(absl::StrCat("response.", status), JsonWriter().Key("response").Raw(response).Take());
  return std::exchange(events_, "");
}

std::string ResponseObjectWriter::Fail(const ApiError& error) {
  Begin();
  request_.store = nullptr;
  const char* code = error.status == 429  ? "rate_limit_exceeded"
                     : error.status < 500 ? "invalid_prompt"
                                          : "server_error";
  JsonWriter cause;
  cause.Key("code").String(error.code.empty() ? code : error.code);
  const std::string members = cause.Key("message").String(error.message).Take();
  JsonWriter outcome;
  outcome.Key("error").BeginObject().Raw(members).EndObject();
  outcome.Key("incomplete_details").Null().Key("usage").Null();
  // Codex reads the first event. OpenAI's SDK raises an exception only for an `error` member.
  Emit("response.failed",
       JsonWriter().Key("response").Raw(Response("failed", outcome.Take())).Take());
  JsonWriter event;
  Emit("error", event.Raw(members)
                    .Key("param")
                    .Null()
                    .Key("error")
                    .BeginObject()
                    .Raw(members)
                    .EndObject()
                    .Take());
  return std::exchange(events_, "");
}

int64_t ResponseObjectWriter::held_bytes() const {
  // The copy for the store has as much text again.
  return static_cast<int64_t>(items_.size() * (request_.store != nullptr ? 2 : 1) +
                              open_text_.size());
}

void ResponseObjectWriter::Begin() {
  if (!request_.stream || sequence_number_ > 0) return;
  const std::string members =
      JsonWriter().Key("response").Raw(Response("in_progress", kNoOutcome)).Take();
  Emit("response.created", members);
  Emit("response.in_progress", members);
}

void ResponseObjectWriter::BeginText(const TextKind& kind) {
  EndText("completed");
  open_kind_ = &kind;
  BeginItem(kind.id_prefix);
  EmitItem("response.output_item.added", TextItem("in_progress", ""));
  item_place_ += R"(,"content_index":0)";
  EmitOfItem("response.content_part.added", "part", TextPart());
}

void ResponseObjectWriter::AddText(const TextKind& kind, const std::string& text) {
  if (text.empty()) return;
  if (open_kind_ != &kind) BeginText(kind);
  open_text_ += text;
  if (request_.stream) EmitOfItem(kind.delta_event, "delta", AsJsonString(text), kind.of_event);
}

void ResponseObjectWriter::EndText(std::string_view status) {
  if (open_kind_ == nullptr) return;
  const std::string part = TextPart();
  EmitOfItem(open_kind_->done_event, "text", AsJsonString(open_text_), open_kind_->of_event);
  EmitOfItem("response.content_part.done", "part", part);
  EndItem(TextItem(status, part));
  // As Transcript joins the items, if the caller sends them back instead of the response's id.
  if (request_.store != nullptr) {
    AppendLine(open_text_, open_kind_ == &kMessage ? std::get<std::string>(answer_.content)
                                                   : answer_.reasoning);
  }
  open_kind_ = nullptr;
  open_text_.clear();
}

std::string ResponseObjectWriter::TextItem(std::string_view status,
                                           std::string_view content) const {
  JsonWriter json;
  json.BeginObject()
      .Key("id")
      .String(item_id_)
      .Raw(open_kind_->of_item)
      .Key("status")
      .String(status);
  return json.Key("content").BeginArray().Raw(content).EndArray().EndObject().Take();
}

std::string ResponseObjectWriter::TextPart() const {
  JsonWriter json;
  json.BeginObject().Key("type").String(open_kind_->part_type).Key("text").String(open_text_);
  return json.Raw(open_kind_->of_part).EndObject().Take();
}

void ResponseObjectWriter::AddCall(const ToolCall& call) {
  EndText("completed");
  const ToolIdentity tool = request_.tools.Find(call.name);
  const std::string value =
      AsJsonString(tool.custom ? InputOfArguments(call.arguments) : call.arguments);
  const char* key = tool.custom ? "input" : "arguments";
  const std::string event =
      tool.custom ? "response.custom_tool_call_input" : "response.function_call_arguments";
  const auto item = [&](std::string_view status, std::string_view so_far) {
    JsonWriter json;
    json.BeginObject().Key("id").String(item_id_);
    json.Key("type").String(tool.custom ? "custom_tool_call" : "function_call");
    json.Key("status").String(status).Key("call_id").String(call.id).Key("name").String(tool.name);
    if (!tool.space.empty()) json.Key("namespace").String(tool.space);
    return json.Key(key).Raw(so_far).EndObject().Take();
  };
  BeginItem(tool.custom ? "ctc_" : "fc_");
  EmitItem("response.output_item.added", item("in_progress", R"("")"));
  EmitOfItem(event + ".delta", "delta", value);
  EmitOfItem(event + ".done", key, value, JsonWriter().Key("name").String(tool.name).Take());
  EndItem(item("completed", value));
  if (request_.store != nullptr) answer_.tool_calls.push_back(call);
}

void ResponseObjectWriter::BeginItem(std::string_view id_prefix) {
  item_id_ = absl::StrCat(Text(id_prefix), request_.settings.request_id, "_", item_count_);
  item_place_ =
      JsonWriter().Key("item_id").String(item_id_).Key("output_index").Int(item_count_).Take();
}

void ResponseObjectWriter::EndItem(const std::string& item) {
  EmitItem("response.output_item.done", item);
  items_.Raw(item);
  ++item_count_;
}

void ResponseObjectWriter::Emit(std::string_view type, std::string_view members) {
  if (!request_.stream) return;
  events_ += SseEvent(type, absl::StrCat(R"({"type":")", Text(type), R"(","sequence_number":)",
                                         sequence_number_++, ",", Text(members), "}"));
}

void ResponseObjectWriter::EmitItem(std::string_view type, std::string_view item) {
  Emit(type, absl::StrCat(R"("output_index":)", item_count_, R"(,"item":)", Text(item)));
}

void ResponseObjectWriter::EmitOfItem(std::string_view type, std::string_view key,
                                      std::string_view json, std::string_view more) {
  Emit(type, JsonWriter().Raw(item_place_).Key(key).Raw(json).Raw(more).Take());
}

std::string ResponseObjectWriter::Response(std::string_view status,
                                           std::string_view outcome) const {
  JsonWriter json;
  json.BeginObject().Key("id").String(id_).Key("object").String("response");
  json.Key("created_at")
      .Int(created_at_)
      .Key("status")
      .String(status)
      .Key("model")
      .String(model_name_);
  json.Key("output").ArrayOf(items_).Raw(outcome).Key("store").Bool(request_.store != nullptr);
  return json.Raw(request_.echoed).EndObject().Take();
}

}  // namespace nibble::openai
