// What the files behind schema.h share.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace nibble::schema {

using Json = nlohmann::ordered_json;

// A place in a caller's schema.
struct Node {
  const Json& json;
  std::string path;  // Such as #/properties/age. Escaped, and fit for a message.

  bool Has(const char* key) const { return json.contains(key); }
  Node operator[](const std::string& key) const;  // It must exist.
  Node operator[](size_t index) const;

  template <class... Pieces>
  absl::Status Error(const Pieces&... pieces) const {
    return Invalid(path, " ", pieces...);
  }
};

// A caller's text, shortened and escaped for a message.
std::string Printable(std::string_view text);

// schema_keywords.cc. These allow no other constraint beside them.
inline constexpr const char* kMainKeywords[] = {"const", "enum", "allOf", "oneOf", "anyOf", "$ref"};
// The one of those that decides how a node is read, or "type". Refuses what is not supported.
absl::StatusOr<std::string> MainKeyword(const Node& node, bool is_root);
// Those that the node names, or else those that its keywords are about.
absl::StatusOr<std::vector<std::string>> TypesOf(const Node& node);

// schema_scalars.cc: each gives the plain schema for a node, as a value of one type.
absl::StatusOr<Json> PlainString(const Node& node);
absl::StatusOr<Json> PlainInteger(const Node& node);
absl::StatusOr<Json> PlainNumber(const Node& node);
// For enum and const. `types` is empty if any will do.
absl::StatusOr<Json> PlainEnum(const Node& node, const std::vector<std::string>& types);
// Copies a pair of keywords such as minItems and maxItems.
absl::Status CopyCounts(const Node& node, const char* least, const char* most, Json& plain);

// A schema that a $ref names. A plain schema's $ref is kDefinitions followed by an index.
struct Definition {
  Node source;
  Json plain;
};
inline constexpr std::string_view kDefinitions = "#/$defs/";

// schema_checks.cc: what can be known only once every $ref is resolved.
// Refuses a definition that has no finite value, or that begins with itself.
absl::Status CheckRecursion(const std::vector<Definition>& definitions);
// These two need the recursion checked.
bool AllowsOnlyObjects(Json plain, std::vector<Definition>& definitions);
// Whether the plain schemas are objects that the value of a property tells apart. If so, they now
// require it.
bool RequireTag(Json& options, std::vector<Definition>& definitions);

}  // namespace nibble::schema
