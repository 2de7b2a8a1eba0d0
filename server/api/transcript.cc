#include "server/api/transcript.h"

#include <utility>

#include "server/api/json.h"
#include "server/parse/content.h"

namespace nibble {

void Transcript::Add(std::string_view role, ChatMessage::Content content) {
  if (role != "assistant") return messages_.push_back({std::string(role), std::move(content)});
  AppendLine(std::move(content), Assistant().content);
}

void Transcript::AddReasoning(std::string_view text) {
  if (!text.empty()) AppendLine(text, Assistant().reasoning);
}

void Transcript::AddCall(ToolCall call) { Assistant().tool_calls.push_back(std::move(call)); }

void Transcript::AddResult(std::string call_id, ChatMessage::Content content) {
  messages_.push_back(
      {.role = "tool", .content = std::move(content), .tool_call_id = std::move(call_id)});
}

ChatMessage& Transcript::Assistant() {
  if (messages_.empty() || messages_.back().role != "assistant") {
    messages_.push_back({"assistant", std::string()});
  }
  return messages_.back();
}

void AppendLine(std::string_view more, std::string& text) { AppendText(more, "\n", text); }

void AppendLine(ChatMessage::Content more, ChatMessage::Content& content) {
  AppendContent(std::move(more), "\n", content);
}

std::string FunctionTool::Json() const {
  JsonWriter json;
  json.BeginObject().Key("type").String("function").Key("function").BeginObject();
  json.Key("name").String(name).Key("description").String(description).Key("parameters");
  json.Raw(parameters.empty() ? R"({"type":"object","properties":{}})" : parameters);
  if (strict) json.Key("strict").Bool(true);
  return json.EndObject().EndObject().Take();
}

absl::Status ReadFunctionSchema(const JsonNode& node, std::string_view key, FunctionTool& tool) {
  ASSIGN_OR_RETURN(tool.strict, node["strict"].GetOr(false));
  ASSIGN_OR_RETURN(tool.parameters, ObjectText(node[key]));
  if (!tool.parameters.empty()) return absl::OkStatus();
  // The tool would silently be taken for one without arguments.
  for (const char* other : {"parameters", "input_schema", "inputSchema", "schema", "properties"}) {
    if (other == key || !node[other].present()) continue;
    return node.Error("has ", other, ", but its schema must be ", Text(key));
  }
  return absl::OkStatus();
}

std::string ToolList(const JsonWriter& tools) {
  return tools.empty() ? "" : JsonWriter().ArrayOf(tools).Take();
}

}  // namespace nibble
