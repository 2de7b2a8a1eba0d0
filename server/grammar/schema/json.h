// JSON with exact numbers and shared parts. It holds schemas, and the items of an answer's arrays
// where they must be unique.
#pragma once

#include <compare>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "server/grammar/budget.h"
#include "server/grammar/schema/decimal.h"

namespace nibble::grammar {

struct Json;
using JsonPtr = std::shared_ptr<const Json>;

struct Json {
  enum Kind { kNull, kFalse, kTrue, kNumber, kString, kArray, kObject };

  // Returns null unless this is an object with that key.
  const Json* Find(std::string_view key) const {
    const auto found = members.find(key);
    return found == members.end() ? nullptr : found->second.get();
  }

  // Values are equal as JSON Schema defines it, so 1 equals 1.0 and the order of keys is ignored.
  std::strong_ordering operator<=>(const Json& other) const;
  bool operator==(const Json& other) const { return (*this <=> other) == 0; }

  Kind kind = kNull;
  std::string text = {};
  Decimal number = {};
  std::vector<JsonPtr> items = {};
  std::map<std::string, JsonPtr, std::less<>> members = {};
};

// An error's message is a predicate, to which the caller adds the subject.
absl::StatusOr<JsonPtr> ParseJson(std::string_view text, Budget& budget);

// A caller's text, shortened and escaped for a message.
std::string Printable(std::string_view text);

}  // namespace nibble::grammar
