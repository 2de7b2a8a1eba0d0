#include "server/openai/chat_request.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "server/api/image_fields.h"
#include "server/api/json.h"
#include "server/log/log.h"
#include "server/parse/content.h"

namespace nibble::openai {
namespace {

// The keys of a message that are read, and those under which clients keep notes of their own.
constexpr auto kMessageKeys = std::to_array<std::string_view>({"role",
                                                               "content",
                                                               "name",
                                                               "reasoning",
                                                               "reasoning_content",
                                                               "refusal",
                                                               "tool_calls",
                                                               "tool_call_id",
                                                               "annotations",
                                                               "cache_control",
                                                               "id",
                                                               "metadata",
                                                               "model",
                                                               "status",
                                                               "provider_specific_fields",
                                                               "reasoning_details",
                                                               "thinking_blocks",
                                                               "timestamp",
                                                               "tool_name",
                                                               "type"});

// The keys of a content part that never hold its text.
constexpr auto kPartNoteKeys = std::to_array<std::string_view>(
    {"type", "annotations", "cache_control", "citations", "id", "metadata"});

bool IsBlank(const std::string& text) { return std::ranges::all_of(text, absl::ascii_isspace); }

// Refuses by name a key of `node` that `is_suspect` of holding what belongs under `proper`.
template <class Predicate>
absl::Status RefuseMistyped(const JsonNode& node, const char* proper, Predicate is_suspect) {
  ASSIGN_OR_RETURN(const auto members, node.Members());
  for (const auto& [key, value] : members) {
    const bool has_data = value.is_string()
                              ? !Equals(value, R"("")")
                              : (value.is_array() || value.is_object()) && value.size() > 0;
    if (!has_data || !is_suspect(key)) continue;
    return node.Error("has no ", proper, ", but has the unknown key ", Quoted(key),
                      "; send that as ", proper, ", or leave it out");
  }
  return absl::OkStatus();
}

// In lower case and without separators, so that toolCalls and tool_calls are alike.
std::string Letters(std::string key) {
  std::erase_if(key, [](char byte) { return !absl::ascii_isalpha(byte); });
  return absl::AsciiStrToLower(key);
}

bool HasContent(const ChatMessage& message) {
  return HasImages(message.content) || !IsBlank(TextOf(message.content));
}

// Unknown keys usually pass, since clients send our own messages back with notes of theirs. They do
// not where the message would otherwise be answered without its text or its calls.
absl::Status RefuseMistypedKeys(const JsonNode& node, const ChatMessage& message) {
  if (message.tool_calls.empty()) {
    RETURN_IF_ERROR(RefuseMistyped(node, "tool_calls", [](const std::string& key) {
      return Letters(key) == "toolcalls" || Letters(key) == "toolcall";
    }));
  }
  if (HasContent(message)) return absl::OkStatus();
  // An answer may well be empty, or be nothing but reasoning or calls.
  const bool may_be_empty = message.role == "assistant";
  return RefuseMistyped(node, "content", [&](const std::string& key) {
    if (std::ranges::count(kMessageKeys, key) > 0) return false;
    constexpr auto kTextKeys = std::to_array<std::string_view>(
        {"content", "contents", "text", "parts", "message", "value"});
    return std::ranges::count(kTextKeys, Letters(key)) > 0 || !may_be_empty ||
           (!node.Has("content") && message.tool_calls.empty() && message.reasoning.empty());
  });
}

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
  auto& content = message.content.emplace<ChatMessage::Parts>();
  ASSIGN_OR_RETURN(const std::vector<JsonNode> parts, node.Items());
  for (const JsonNode& part : parts) {
    if (!part["type"].present()) RETURN_IF_ERROR(RefuseMedia(part));
    ASSIGN_OR_RETURN(const std::string type, part["type"].Get<std::string>());
    if (type == "image_url") {
      ASSIGN_OR_RETURN(content.emplace_back(), ReadImageUrl(part[type]));
      continue;
    }
    if (type != "text" && type != "refusal") return UnsupportedType(part, "text and image_url are");
    RETURN_IF_ERROR(RefuseMedia(part));
    std::string& text = content.emplace_back().emplace<std::string>();
    RETURN_IF_ERROR(Fields::Assign(part[type], text));
    if (!IsBlank(text)) continue;
    RETURN_IF_ERROR(RefuseMistyped(part, type.c_str(), [&](const std::string& key) {
      return key != type && std::ranges::count(kPartNoteKeys, key) == 0;
    }));
  }
  return absl::OkStatus();
}

absl::StatusOr<ToolCall> ReadToolCall(const JsonNode& node) {
  ToolCall call;
  ASSIGN_OR_RETURN(call.id, node["id"].GetOr<std::string>(""));
  ASSIGN_OR_RETURN(const JsonNode function, FunctionOf(node));
  ASSIGN_OR_RETURN(call.name, function["name"].Get<std::string>());
  ASSIGN_OR_RETURN(call.arguments, JsonText(function["arguments"], "a string or an object"));
  if (IsBlank(call.arguments)) {
    RETURN_IF_ERROR(RefuseMistyped(function, "arguments", [](auto& key) { return key != "name"; }));
  }
  return call;
}

absl::StatusOr<ChatMessage> ReadMessage(const JsonNode& node) {
  ChatMessage message;
  ASSIGN_OR_RETURN(message.role, node["role"].Get<std::string>());
  if (message.role == "developer") message.role = "system";
  RETURN_IF_ERROR(ReadContent(node["content"], message));
  if (!HasContent(message)) RETURN_IF_ERROR(ReadContent(node["refusal"], message));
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
  RETURN_IF_ERROR(RefuseMistypedKeys(node, message));
  return message;
}

// Chat Completions has the name inside `function`, and clients of the Responses API beside it.
absl::StatusOr<std::string> ReadToolName(const JsonNode& node) {
  ASSIGN_OR_RETURN(const JsonNode function, FunctionOf(node));
  return (function.present() || !node.Has("name") ? function : node)["name"].Get<std::string>();
}

absl::StatusOr<ToolChoice> ReadAllowedTools(const JsonNode& node, ToolNameReader read_name) {
  using enum ToolChoice::Mode;
  ASSIGN_OR_RETURN(const std::string mode, node["mode"].GetOr<std::string>("auto"));
  if (mode != "auto" && mode != "required") {
    return node["mode"].Error("must be auto or required, but is ", Quoted(mode));
  }
  if (!node["tools"].present()) return node["tools"].Error("is missing; it must be a list");
  ASSIGN_OR_RETURN(const std::vector<JsonNode> tools,
                   ParseList(node["tools"], "allowed_tools", {}));
  if (tools.empty() && mode == "required") return node["tools"].Error("must not be empty");
  ToolChoice choice{tools.empty() ? kNone : mode == "auto" ? kAuto : kRequired};
  for (const JsonNode& tool : tools) {
    ASSIGN_OR_RETURN(choice.names.emplace_back(), read_name(tool));
  }
  return choice;
}

absl::Status ReadTemplateArguments(Fields& fields, Conversation& chat) {
  ASSIGN_OR_RETURN(chat.template_arguments, ObjectText(fields.Take("chat_template_kwargs")));
  // Ollama's field is a switch or a level.
  if (fields.Take("think").is_string()) {
    fields.Read("think", chat.reasoning_effort);
  } else {
    fields.Read("think", chat.thinking);
  }
  fields.Read("reasoning_effort", chat.reasoning_effort);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ToolChoice> ReadToolChoice(const JsonNode& node, ToolNameReader read_name) {
  using enum ToolChoice::Mode;
  if (node.is_object()) {
    if (Equals(node["type"], R"("allowed_tools")")) {
      return ReadAllowedTools(node.Has("allowed_tools") ? node["allowed_tools"] : node, read_name);
    }
    ASSIGN_OR_RETURN(std::string name, read_name(node));
    return ToolChoice{kNamed, {std::move(name)}};
  }
  std::string mode = "auto";
  if (node.present()) RETURN_IF_ERROR(Fields::Assign(node, mode));
  if (mode == "auto") return ToolChoice{kAuto};
  if (mode == "none") return ToolChoice{kNone};
  if (mode == "required") return ToolChoice{kRequired};
  return node.Error("must be auto, none, required or a function, but is ", Quoted(mode));
}

absl::Status ReadConversation(Fields& fields, Conversation& chat) {
  const JsonNode messages = fields.Take("messages");
  ASSIGN_OR_RETURN(const std::vector<JsonNode> items, messages.Items());
  if (items.empty()) return messages.Error("must have at least 1 message");
  for (const JsonNode& item : items) {
    ASSIGN_OR_RETURN(chat.messages.emplace_back(), ReadMessage(item));
  }
  RETURN_IF_ERROR(RefuseImageSizing(fields, chat));
  ASSIGN_OR_RETURN(chat.tools, JsonText(fields.Take("tools"), "a list"));
  if (chat.tools == "[]") chat.tools.clear();
  RETURN_IF_ERROR(ReadTemplateArguments(fields, chat));
  fields.Read("continue_final_message", chat.continue_final_message);
  chat.add_generation_prompt = !chat.continue_final_message;
  fields.Read("add_generation_prompt", chat.add_generation_prompt);
  return absl::OkStatus();
}

absl::Status ReadChat(Fields& fields, Request& request) {
  GenerationRequest& settings = request.settings;
  RETURN_IF_ERROR(ReadConversation(fields, settings.chat.emplace()));
  ASSIGN_OR_RETURN(settings.tool_choice, ReadToolChoice(fields.Take("tool_choice"), ReadToolName));
  fields.Read("parallel_tool_calls", settings.parallel_tool_calls);
  fields.Read("logprobs", settings.logprobs);
  fields.Read("top_logprobs", settings.top_logprobs);
  fields.Read("include_reasoning", request.include_reasoning);
  settings.logprobs_of_text = true;
  settings.stream_calls = request.stream;
  return absl::OkStatus();
}

}  // namespace nibble::openai
