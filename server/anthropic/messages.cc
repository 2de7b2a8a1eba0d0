#include "server/anthropic/messages.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/anthropic/signature.h"
#include "server/api/fields.h"
#include "server/api/image_fields.h"
#include "server/api/json.h"
#include "server/api/transcript.h"
#include "server/log/log.h"
#include "server/parse/content.h"

namespace nibble::anthropic {
namespace {

// Claude Code starts its system prompt with a line for Anthropic's gateway, which holds a hash of
// the conversation. In a prompt it would keep all that follows it out of the prefix cache.
void DropBillingLine(std::string& system) {
  if (!system.starts_with("x-anthropic-billing-header:")) return;
  system.erase(0, std::min(system.find('\n'), system.size() - 1) + 1);
}

using Content = ChatMessage::Content;

absl::StatusOr<ImageFile> ReadImage(const JsonNode& source) {
  ASSIGN_OR_RETURN(const std::string type, source["type"].Get<std::string>());
  if (type == "base64") return ReadBase64Image(source["data"]);
  if (type == "url") return ReadImageUrl(source);
  return UnsupportedType(source, "base64 is");
}

class MessageReader {
 public:
  MessageReader(ToolSet& tools, Conversation& chat) : tools_(tools), transcript_(chat) {}

  absl::Status ReadSystem(const JsonNode& node) {
    if (!node.present()) return absl::OkStatus();
    ASSIGN_OR_RETURN(Content content, ReadContent(node));
    std::string* text = std::get_if<std::string>(&content);
    if (text != nullptr) DropBillingLine(*text);
    if (text == nullptr || !text->empty()) transcript_.Add("system", std::move(content));
    return absl::OkStatus();
  }

  absl::Status Read(const JsonNode& message) {
    ASSIGN_OR_RETURN(const std::string role, message["role"].Get<std::string>());
    if (role != "user" && role != "assistant" && role != "system") {
      return message["role"].Error("must be user, assistant or system, but is ", Quoted(role));
    }
    RETURN_IF_ERROR(RefuseMedia(message));
    if (message["tool_calls"].size() > 0) {
      return message["tool_calls"].Error("is not a field of this API; send tool_use blocks");
    }
    const JsonNode content = message["content"];
    if (role == "system" || !content.is_array() || content.size() == 0) {
      ASSIGN_OR_RETURN(Content whole, ReadContent(content));
      transcript_.Add(role, std::move(whole));
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const std::vector<JsonNode> blocks, content.Items());
    if (role == "user") return ReadUser(blocks);
    for (const JsonNode& block : blocks) RETURN_IF_ERROR(ReadAssistant(block));
    return absl::OkStatus();
  }

 private:
  // The results come first, since nothing may stand between them and their calls.
  absl::Status ReadUser(const std::vector<JsonNode>& blocks) {
    Content content;
    for (const JsonNode& block : blocks) {
      if (Equals(block["type"], R"("tool_result")")) {
        RETURN_IF_ERROR(ReadResult(block));
        continue;
      }
      RETURN_IF_ERROR(AppendBlock(block, content));
    }
    if (!std::holds_alternative<std::monostate>(content))
      transcript_.Add("user", std::move(content));
    return absl::OkStatus();
  }

  absl::Status ReadResult(const JsonNode& block) {
    ASSIGN_OR_RETURN(std::string id, block["tool_use_id"].Get<std::string>());
    ASSIGN_OR_RETURN(const bool failed, block["is_error"].GetOr(false));
    Content content = failed ? "Error: " : "";  // Templates have no other place for the flag.
    if (block["content"].present()) {
      ASSIGN_OR_RETURN(Content more, ReadContent(block["content"]));
      AppendContent(std::move(more), "", content);
    }
    transcript_.AddResult(std::move(id), std::move(content));
    return absl::OkStatus();
  }

  absl::Status ReadAssistant(const JsonNode& block) {
    ASSIGN_OR_RETURN(const std::string type, block["type"].Get<std::string>());
    if (type == "thinking") {
      ASSIGN_OR_RETURN(const std::string text, block["thinking"].Get<std::string>());
      ASSIGN_OR_RETURN(const std::string signature, block["signature"].GetOr<std::string>(""));
      transcript_.AddReasoning(text.empty() ? HiddenReasoning(signature) : text);
    } else if (type == "tool_use") {
      ToolCall call;
      ASSIGN_OR_RETURN(call.id, block["id"].Get<std::string>());
      ASSIGN_OR_RETURN(call.name, block["name"].Get<std::string>());
      ASSIGN_OR_RETURN(call.arguments, ObjectText(block["input"]));
      if (call.arguments.empty()) return block["input"].Error("is missing; it must be an object");
      transcript_.AddCall(std::move(call));
    } else if (type != "redacted_thinking") {  // Only Anthropic can read that.
      ASSIGN_OR_RETURN(std::string text, BlockText(block));
      transcript_.Add("assistant", std::move(text));
    }
    return absl::OkStatus();
  }

  // A string, or a list of blocks that are images or stand for text.
  absl::StatusOr<Content> ReadContent(const JsonNode& node) {
    Content content = "";
    if (node.is_string()) {
      ASSIGN_OR_RETURN(content, node.Get<std::string>());
      return content;
    }
    if (!node.is_array()) return node.Error("must be a string or a list of blocks");
    ASSIGN_OR_RETURN(const std::vector<JsonNode> blocks, node.Items());
    for (const JsonNode& block : blocks) RETURN_IF_ERROR(AppendBlock(block, content));
    return content;
  }

  absl::Status AppendBlock(const JsonNode& block, Content& content) {
    if (Equals(block["type"], R"("image")")) {
      ASSIGN_OR_RETURN(ImageFile image, ReadImage(block["source"]));
      AppendLine(ChatMessage::Parts{std::move(image)}, content);
    } else {
      ASSIGN_OR_RETURN(std::string text, BlockText(block));
      AppendLine(std::move(text), content);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> BlockText(const JsonNode& block) {
    ASSIGN_OR_RETURN(const std::string type, block["type"].Get<std::string>());
    if (type == "text") {
      RETURN_IF_ERROR(RefuseMedia(block));
      return block["text"].Get<std::string>();
    }
    if (type == "tool_reference") return tools_.Refer(block["tool_name"]);
    const JsonNode tool = block["tool"];
    if (type == "tool_addition") {
      return tool.Has("definition") ? tools_.Define(tool["definition"])
                                    : tools_.Refer(tool["name"]);
    }
    if (type == "tool_removal") {
      ASSIGN_OR_RETURN(const std::string name, tool["name"].Get<std::string>());
      return "You can no longer call this tool: " + name;
    }
    return UnsupportedType(
        block,
        "text, an assistant's thinking and tool_use, and a user's image and tool_result are");
  }

  ToolSet& tools_;
  Transcript transcript_;
};

}  // namespace

absl::Status ReadMessages(const JsonNode& system, const JsonNode& messages, ToolSet& tools,
                          Conversation& chat) {
  MessageReader reader(tools, chat);
  RETURN_IF_ERROR(reader.ReadSystem(system));
  ASSIGN_OR_RETURN(const std::vector<JsonNode> items, messages.Items());
  for (const JsonNode& item : items) RETURN_IF_ERROR(reader.Read(item));

  // A last message of the assistant is the start of the answer.
  if (!chat.messages.empty() && chat.messages.back().role == "assistant") {
    const ChatMessage& last = chat.messages.back();
    if (!last.tool_calls.empty())
      return messages.Error("ends with a tool_use that has no tool_result");
    chat.continue_final_message = !std::get<std::string>(last.content).empty();
    chat.add_generation_prompt = !chat.continue_final_message;
    if (!chat.continue_final_message) chat.messages.pop_back();
  }
  if (items.empty() || chat.messages.empty()) return messages.Error("must have at least 1 message");
  return absl::OkStatus();
}

}  // namespace nibble::anthropic
