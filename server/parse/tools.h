#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "base/status.h"

namespace nibble {

// A set of JSON's types.
enum JsonTypes : unsigned {
  kJsonString = 1,
  kJsonInteger = 2,
  kJsonFraction = 4,
  kJsonNumber = kJsonInteger | kJsonFraction,
  kJsonBoolean = 8,
  kJsonNull = 16,
  kJsonArray = 32,
  kJsonObject = 64,
  kAnyJson = 127,
};

// What a schema says about the type of a value.
struct ValueTypes {
  using Strings = std::set<std::string, std::less<>>;

  bool ListsString(std::string_view text) const {
    return (json & kJsonString) != 0 && strings && strings->contains(text);
  }

  unsigned json = kAnyJson;  // JsonTypes.
  // The strings of its enums that also spell another type, such as "1" and "None". It may be null.
  std::shared_ptr<const Strings> strings = {};
};

// What reading and constraining a call need to know of a tool.
struct Tool {
  bool Owns(std::string_view key) const { return types.contains(key); }
  const ValueTypes& TypesOf(std::string_view key) const {
    const auto found = types.find(key);
    return found == types.end() ? other_types : found->second;
  }

  int index = 0;           // In the request's list.
  std::string parameters;  // A JSON Schema, or empty.
  bool strict = false;     // The caller wants every call to fit `parameters`.
  bool held = false;       // In this answer, a grammar holds its calls to `parameters`.
  std::map<std::string, ValueTypes, std::less<>> types;  // Those of each property.
  ValueTypes other_types;                                // Those of keys that are not listed.
};

using Tools = std::map<std::string, Tool, std::less<>>;  // By name.

// From Conversation::tools. Each tool needs a name of its own.
absl::StatusOr<Tools> ReadTools(std::string_view text);

// The names that a call may have without being listed, as a pattern and as a test.
inline constexpr char kPlausibleToolName[] = "[A-Za-z0-9_.:/-]{1,128}";
bool IsPlausibleToolName(std::string_view name);

}  // namespace nibble
