#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_file.h"
#include "base/status.h"

namespace nibble {

inline constexpr int kMaxJsonDepth = 128;
inline constexpr int kMaxJsonValues = 1 << 20;

using OrderedKeys = std::initializer_list<std::string_view>;

// Parses a request's body within those limits and kMaxBytesBesideImages. Half an emoji becomes
// U+FFFD.
//
// Nodes sort their keys, but models follow the order of a schema's. So an object or a list under
// one of `ordered_keys`, at any depth, becomes a string of its text, which JsonText reads.
absl::StatusOr<JsonNode> ParseBody(std::string_view body, OrderedKeys ordered_keys);
// The items of a list that ParseBody has made a string. Their errors call the list `name`.
absl::StatusOr<std::vector<JsonNode>> ParseList(const JsonNode& node, std::string_view name,
                                                OrderedKeys ordered_keys);
// The text of an object that ParseBody has made a string, or nothing if the node is absent.
absl::StatusOr<std::string> ObjectText(const JsonNode& node);
// Empty if the node is absent. `expected` is what an error says that it must be.
absl::StatusOr<std::string> JsonText(const JsonNode& node, const char* expected);

std::string Dump(const JsonNode& node);
// Whether the node has the value that `json` spells.
bool Equals(const JsonNode& node, std::string_view json);

}  // namespace nibble
