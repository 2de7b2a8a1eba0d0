// Tools and calls as text, for a template that has no place for them.
#pragma once

#include <string>
#include <string_view>

#include "server/parse/conversation.h"
#include "server/parse/dialect.h"

namespace nibble {

// Lists Conversation::tools, which must be a JSON array, and says how to call them.
std::string DescribeTools(std::string_view tools, const ChatDialect& dialect);
// A call as that description asks for it.
std::string CallAsText(const ToolCall& call, const ChatDialect& dialect);
inline constexpr char kResultHeading[] = "The tool's result:\n";

// An earlier call's arguments as the JSON object that templates need. Agents send back whatever a
// model wrote, so arguments that were cut off are closed, and any other text is kept under a key.
std::string ArgumentsAsObject(std::string_view arguments);

}  // namespace nibble
