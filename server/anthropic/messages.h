#pragma once

#include "base/json_file.h"
#include "base/status.h"
#include "server/anthropic/tools.h"
#include "server/parse/conversation.h"

namespace nibble::anthropic {

// Reads a request's `system` and `messages` into `chat`. Their blocks may refer or add to `tools`.
absl::Status ReadMessages(const JsonNode& system, const JsonNode& messages, ToolSet& tools,
                          Conversation& chat);

}  // namespace nibble::anthropic
