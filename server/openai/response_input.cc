#include "server/openai/response_input.h"

#include <string>
#include <utility>
#include <vector>

#include "server/api/fields.h"
#include "server/api/json.h"
#include "server/log/log.h"
#include "server/openai/response_tools.h"

namespace nibble::openai {
namespace {

// A string, or a list of parts that are all text.
absl::StatusOr<std::string> ReadText(const JsonNode& node) {
  if (node.is_string()) return node.Get<std::string>();
  if (!node.is_array()) return node.Error("must be a string or a list of parts");
  ASSIGN_OR_RETURN(const std::vector<JsonNode> parts, node.Items());
  std::string text;
  for (const JsonNode& part : parts) {
    ASSIGN_OR_RETURN(const std::string type, part["type"].Get<std::string>());
    if (type != "text" && type != "refusal" && !type.ends_with("_text")) {
      return UnsupportedType(part, "text is");
    }
    RETURN_IF_ERROR(RefuseMedia(part));
    ASSIGN_OR_RETURN(const std::string more,
                     part[type == "refusal" ? "refusal" : "text"].Get<std::string>());
    AppendLine(more, text);
  }
  return text;
}

absl::Status ReadMessage(const JsonNode& item, Transcript& transcript) {
  ASSIGN_OR_RETURN(std::string role, item["role"].Get<std::string>());
  if (role == "developer") role = "system";
  if (role != "system" && role != "user" && role != "assistant") {
    return item["role"].Error("must be user, assistant, system or developer, but is ",
                              Quoted(role));
  }
  RETURN_IF_ERROR(RefuseMedia(item));
  if (item["tool_calls"].size() > 0) {
    return item["tool_calls"].Error("is not a field of this API; send function_call items");
  }
  ASSIGN_OR_RETURN(std::string text, ReadText(item["content"]));
  transcript.AddText(role, std::move(text));
  return absl::OkStatus();
}

// Other servers' items may have only a summary, or only encrypted content, which means nothing
// here.
absl::Status ReadReasoning(const JsonNode& item, Transcript& transcript) {
  const JsonNode parts = item[item["content"].size() > 0 ? "content" : "summary"];
  if (!parts.present()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string text, ReadText(parts));
  transcript.AddReasoning(text);
  return absl::OkStatus();
}

absl::Status ReadCall(const JsonNode& item, bool custom, Transcript& transcript) {
  ToolCall call;
  ASSIGN_OR_RETURN(call.id, item["call_id"].Get<std::string>());
  ASSIGN_OR_RETURN(call.name, ReadFlatName(item));
  ASSIGN_OR_RETURN(call.arguments, item[custom ? "input" : "arguments"].Get<std::string>());
  if (custom) call.arguments = ArgumentsOfInput(call.arguments);
  transcript.AddCall(std::move(call));
  return absl::OkStatus();
}

absl::Status ReadItem(const JsonNode& item, Transcript& transcript) {
  ASSIGN_OR_RETURN(const std::string type, item["type"].GetOr<std::string>("message"));
  if (type == "message") return ReadMessage(item, transcript);
  if (type == "reasoning") return ReadReasoning(item, transcript);
  if (type == "function_call") return ReadCall(item, /*custom=*/false, transcript);
  if (type == "custom_tool_call") return ReadCall(item, /*custom=*/true, transcript);
  if (type != "function_call_output" && type != "custom_tool_call_output") {
    return UnsupportedType(
        item, "messages, reasoning, and the calls and outputs of function and custom tools are");
  }
  ASSIGN_OR_RETURN(std::string call_id, item["call_id"].Get<std::string>());
  ASSIGN_OR_RETURN(std::string output, ReadText(item["output"]));
  transcript.AddResult(std::move(call_id), std::move(output));
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadInput(const JsonNode& node, Transcript& transcript) {
  if (node.is_string()) {
    ASSIGN_OR_RETURN(std::string text, node.Get<std::string>());
    transcript.AddText("user", std::move(text));
    return absl::OkStatus();
  }
  if (node.present() && !node.is_array()) return node.Error("must be a string or a list of items");
  ASSIGN_OR_RETURN(const std::vector<JsonNode> items, node.Items());
  for (const JsonNode& item : items) RETURN_IF_ERROR(ReadItem(item, transcript));
  return absl::OkStatus();
}

}  // namespace nibble::openai
