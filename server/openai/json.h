#pragma once

#include <string>
#include <string_view>

#include "base/json_file.h"
#include "base/status.h"

namespace nibble::openai {

inline constexpr int kMaxJsonDepth = 128;
inline constexpr int kMaxJsonValues = 1 << 20;

// Parses a request's body within those limits. Half an emoji becomes U+FFFD.
//
// Nodes sort their keys, but models follow the order
// of a schema's. So an object or a list under one of the keys `tools`, `arguments`, `schema`,
// `json` and `chat_template_kwargs` becomes a string of its text, which JsonText reads.
absl::StatusOr<JsonNode> ParseBody(std::string_view body);
// Empty if the node is absent. `expected` is what an error says that it must be.
absl::StatusOr<std::string> JsonText(const JsonNode& node, const char* expected);

std::string Dump(const JsonNode& node);
// Whether the node has the value that `json` spells.
bool Equals(const JsonNode& node, std::string_view json);

}  // namespace nibble::openai
