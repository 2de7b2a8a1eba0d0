#include "server/openai/chat_request.h"

#include <string>
#include <utility>
#include <vector>

#include "server/log/log.h"
#include "server/openai/json.h"
#include "server/parse/json_text.h"

namespace nibble::openai {
namespace {

// The `function` of a tool call or a tool choice.
absl::StatusOr<JsonNode> FunctionOf(const JsonNode& node) {
  ASSIGN_OR_RETURN(const std::string type, node["type"].GetOr<std::string>("function"));
  if (type == "function") return node["function"];
  return Unsupported(node["type"], "is ", Quoted(type), ", but only function is supported");
}

absl::Status ReadContent(const JsonNode& node, ChatMessage& message) {
  if (!node.present()) return absl::OkStatus();
  RETURN_IF_ERROR(RefuseMedia(node));
  if (node.is_string()) return Fields::Assign(node, message.content.emplace<std::string>());
  if (!node.is_array()) return node.Error("must be a string or a list of parts");
  auto& texts = message.content.emplace<ChatMessage::Parts>();
  ASSIGN_OR_RETURN(const std::vector<JsonNode> parts, node.Items());
  for (const JsonNode& part : parts) {
    if (!part["type"].present()) RETURN_IF_ERROR(RefuseMedia(part));
    ASSIGN_OR_RETURN(const std::string type, part["type"].Get<std::string>());
    if (type != "text" && type != "refusal") {
      return Unsupported(part["type"], "is ", Quoted(type), ", but only text is supported");
    }
    RETURN_IF_ERROR(RefuseMedia(part));
    RETURN_IF_ERROR(Fields::Assign(part[type], texts.emplace_back()));
  }
  return absl::OkStatus();
}

absl::StatusOr<ToolCall> ReadToolCall(const JsonNode& node) {
  ToolCall call;
  ASSIGN_OR_RETURN(call.id, node["id"].GetOr<std::string>(""));
  ASSIGN_OR_RETURN(const JsonNode function, FunctionOf(node));
  ASSIGN_OR_RETURN(call.name, function["name"].Get<std::string>());
  ASSIGN_OR_RETURN(call.arguments, JsonText(function["arguments"], "a string or an object"));
  return call;
}

// Keys that it does not know pass: clients send back our own messages with notes of theirs.
absl::StatusOr<ChatMessage> ReadMessage(const JsonNode& node) {
  ChatMessage message;
  ASSIGN_OR_RETURN(message.role, node["role"].Get<std::string>());
  if (message.role == "developer") message.role = "system";
  RETURN_IF_ERROR(ReadContent(node["content"], message));
  for (const char* key : {"reasoning_content", "reasoning"}) {
    ASSIGN_OR_RETURN(message.reasoning, node[key].GetOr(message.reasoning));
  }
  ASSIGN_OR_RETURN(message.name, node["name"].GetOr<std::string>(""));
  ASSIGN_OR_RETURN(message.tool_call_id, node["tool_call_id"].GetOr<std::string>(""));
  ASSIGN_OR_RETURN(const std::vector<JsonNode> calls, node["tool_calls"].Items());
  for (const JsonNode& call : calls) {
    ASSIGN_OR_RETURN(message.tool_calls.emplace_back(), ReadToolCall(call));
  }
  RETURN_IF_ERROR(RefuseMedia(node));
  if (const JsonNode call = node["function_call"]; call.present()) {
    return Unsupported(call, "is not supported");
  }
  return message;
}

absl::StatusOr<ToolChoice> ReadToolChoice(const JsonNode& node) {
  using enum ToolChoice::Mode;
  if (node.is_object()) {
    ASSIGN_OR_RETURN(const JsonNode function, FunctionOf(node));
    ASSIGN_OR_RETURN(std::string name, function["name"].Get<std::string>());
    return ToolChoice{kNamed, std::move(name)};
  }
  std::string mode = "auto";
  if (node.present()) RETURN_IF_ERROR(Fields::Assign(node, mode));
  if (mode == "auto") return ToolChoice{kAuto};
  if (mode == "none") return ToolChoice{kNone};
  if (mode == "required") return ToolChoice{kRequired};
  return node.Error("must be auto, none, required or a function, but is ", Quoted(mode));
}

absl::StatusOr<std::string> ReadTemplateArguments(Fields& fields) {
  const JsonNode node = fields.Take("chat_template_kwargs");
  ASSIGN_OR_RETURN(std::string given, JsonText(node, "an object"));
  if (given.empty()) given = "{}";
  if (!given.starts_with('{')) return node.Error("must be an object");

  std::string effort;
  fields.Read("reasoning_effort", effort);
  if (effort.empty()) return given;
  // Templates know it by one name or the other. The caller's own arguments come last, and so win.
  return absl::StrCat(R"({"reasoning_effort":)", AsJsonString(effort), R"(,"enable_thinking":)",
                      effort == "none" ? "false" : "true", given == "{}" ? "" : ",",
                      given.substr(1));
}

}  // namespace

absl::Status ReadChat(Fields& fields, GenerationRequest& settings) {
  Conversation& chat = settings.chat.emplace();
  const JsonNode messages = fields.Take("messages");
  ASSIGN_OR_RETURN(const std::vector<JsonNode> items, messages.Items());
  if (items.empty()) return messages.Error("must have at least 1 message");
  for (const JsonNode& item : items) {
    ASSIGN_OR_RETURN(chat.messages.emplace_back(), ReadMessage(item));
  }
  ASSIGN_OR_RETURN(chat.tools, JsonText(fields.Take("tools"), "a list"));
  if (chat.tools == "[]") chat.tools.clear();
  ASSIGN_OR_RETURN(chat.template_arguments, ReadTemplateArguments(fields));
  fields.Read("continue_final_message", chat.continue_final_message);
  chat.add_generation_prompt = !chat.continue_final_message;
  fields.Read("add_generation_prompt", chat.add_generation_prompt);

  ASSIGN_OR_RETURN(settings.tool_choice, ReadToolChoice(fields.Take("tool_choice")));
  fields.Read("parallel_tool_calls", settings.parallel_tool_calls);
  fields.Read("logprobs", settings.logprobs);
  fields.Read("top_logprobs", settings.top_logprobs);
  return absl::OkStatus();
}

}  // namespace nibble::openai
