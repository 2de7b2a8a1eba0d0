#pragma once

#include <string>

#include "base/status.h"
#include "server/api/fields.h"
#include "server/openai/request.h"

namespace nibble::openai {

// Gives the name of the tool that a node of `tool_choice` stands for.
using ToolNameReader = absl::StatusOr<std::string> (*)(const JsonNode& node);
absl::StatusOr<ToolChoice> ReadToolChoice(const JsonNode& node, ToolNameReader read_name);

// Reads the fields of a chat completion that make its prompt.
absl::Status ReadConversation(Fields& fields, Conversation& chat);
// Reads the fields that only /v1/chat/completions has.
absl::Status ReadChat(Fields& fields, Request& request);

}  // namespace nibble::openai
