#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "base/status.h"

namespace nibble {

// A set of JSON's types.
enum JsonTypes : unsigned {
  kJsonString = 1,
  kJsonNumber = 2,
  kJsonBoolean = 4,
  kJsonNull = 8,
  kJsonArray = 16,
  kJsonObject = 32,
  kAnyJson = 63,
};

// What reading and constraining a call need to know of a tool.
struct Tool {
  std::string parameters;                              // A JSON Schema, or empty.
  std::map<std::string, unsigned, std::less<>> types;  // The JsonTypes of each property.
};

using Tools = std::map<std::string, Tool, std::less<>>;  // By name.

// From Conversation::tools. Each tool needs a name of its own.
absl::StatusOr<Tools> ReadTools(std::string_view text);

}  // namespace nibble
