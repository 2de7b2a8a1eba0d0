// Builds a conversation for the APIs that send it in small pieces, as items or as blocks.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json_file.h"
#include "server/api/json_writer.h"
#include "server/parse/conversation.h"

namespace nibble {

// Adds pieces to a conversation. Those of one turn of the assistant become one message, and content
// without images is one string: agents send the same text now as a string and now as parts, and it
// must give the same prompt for the prefix cache to find it.
class Transcript {
 public:
  explicit Transcript(Conversation& chat) : messages_(chat.messages) {
    chat.keeps_system_messages = true;  // Agents send several, and some between turns.
  }

  void Add(std::string_view role, ChatMessage::Content content);
  void AddReasoning(std::string_view text);
  void AddCall(ToolCall call);
  void AddResult(std::string call_id, ChatMessage::Content content);

 private:
  ChatMessage& Assistant();

  std::vector<ChatMessage>& messages_;
};

// Appends `more`, on a new line if there is text already.
void AppendLine(std::string_view more, std::string& text);
void AppendLine(ChatMessage::Content more, ChatMessage::Content& content);

// A tool in the form that Conversation::tools lists, and chat templates print.
struct FunctionTool {
  std::string Json() const;

  std::string name;
  std::string description;
  std::string parameters;  // The text of a JSON Schema, or empty.
  bool strict = false;
};

// Reads a tool's `strict`, and the schema under `key`, which ParseBody has made a string.
absl::Status ReadFunctionSchema(const JsonNode& node, std::string_view key, FunctionTool& tool);

// The value of Conversation::tools, from the JSON of each tool.
std::string ToolList(const JsonWriter& tools);

}  // namespace nibble
