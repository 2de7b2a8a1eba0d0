#include "server/openai/response_input.h"

#include <string>
#include <utility>
#include <vector>

#include "server/api/fields.h"
#include "server/api/image_fields.h"
#include "server/api/json.h"
#include "server/log/log.h"
#include "server/openai/response_tools.h"
#include "server/parse/content.h"

namespace nibble::openai {
namespace {

using Content = ChatMessage::Content;

absl::StatusOr<Content> ReadPart(const JsonNode& part) {
  ASSIGN_OR_RETURN(const std::string type, part["type"].Get<std::string>());
  if (type == "input_image") {
    if (part["file_id"].present()) {
      return Unsupported(part["file_id"], "is not supported; send a data: URL as image_url");
    }
    ASSIGN_OR_RETURN(ImageFile image, ReadImageUrl(part["image_url"]));
    return Content(ChatMessage::Parts{std::move(image)});
  }
  if (type != "text" && type != "refusal" && !type.ends_with("_text")) {
    return UnsupportedType(part, "text and input_image are");
  }
  RETURN_IF_ERROR(RefuseMedia(part));
  ASSIGN_OR_RETURN(std::string text,
                   part[type == "refusal" ? "refusal" : "text"].Get<std::string>());
  return Content(std::move(text));
}

absl::StatusOr<Content> ReadContent(const JsonNode& node) {
  Content content = "";
  if (node.is_string()) {
    ASSIGN_OR_RETURN(content, node.Get<std::string>());
    return content;
  }
  if (!node.is_array()) return node.Error("must be a string or a list of parts");
  ASSIGN_OR_RETURN(const std::vector<JsonNode> parts, node.Items());
  for (const JsonNode& part : parts) {
    ASSIGN_OR_RETURN(Content more, ReadPart(part));
    AppendLine(std::move(more), content);
  }
  return content;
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
  ASSIGN_OR_RETURN(Content content, ReadContent(item["content"]));
  transcript.Add(role, std::move(content));
  return absl::OkStatus();
}

// Other servers' items may have only a summary, or only encrypted content, which means nothing
// here.
absl::Status ReadReasoning(const JsonNode& item, Transcript& transcript) {
  const JsonNode parts = item[item["content"].size() > 0 ? "content" : "summary"];
  if (!parts.present()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Content content, ReadContent(parts));
  if (HasImages(content)) return parts.Error("must not have an image");
  transcript.AddReasoning(TextOf(content));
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
  ASSIGN_OR_RETURN(Content output, ReadContent(item["output"]));
  transcript.AddResult(std::move(call_id), std::move(output));
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadInput(const JsonNode& node, Transcript& transcript) {
  if (node.is_string()) {
    ASSIGN_OR_RETURN(std::string text, node.Get<std::string>());
    transcript.Add("user", std::move(text));
    return absl::OkStatus();
  }
  if (node.present() && !node.is_array()) return node.Error("must be a string or a list of items");
  ASSIGN_OR_RETURN(const std::vector<JsonNode> items, node.Items());
  for (const JsonNode& item : items) RETURN_IF_ERROR(ReadItem(item, transcript));
  return absl::OkStatus();
}

}  // namespace nibble::openai
