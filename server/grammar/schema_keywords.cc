#include <algorithm>
#include <set>

#include "server/grammar/schema_parts.h"

namespace nibble::schema {
namespace {

bool IsOneOf(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

// Keywords that say nothing about which values are valid.
bool IsAnnotation(std::string_view key) {
  return key.starts_with("x-") ||
         IsOneOf(key, {"$comment", "$defs", "$schema", "contentEncoding", "contentMediaType",
                       "default", "definitions", "deprecated", "description", "discriminator",
                       "example", "examples", "id", "readOnly", "title", "writeOnly"});
}

// The type that a supported keyword is about, or null.
const char* TypeOfKeyword(std::string_view key) {
  if (IsOneOf(key, {"minLength", "maxLength", "format"})) return "string";
  if (IsOneOf(key, {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"})) return "number";
  if (IsOneOf(key, {"items", "prefixItems", "additionalItems", "minItems", "maxItems"})) {
    return "array";
  }
  if (IsOneOf(key, {"properties", "required", "additionalProperties", "propertyNames"})) {
    return "object";
  }
  return nullptr;
}

}  // namespace

absl::StatusOr<std::string> MainKeyword(const Node& node, bool is_root) {
  std::string main = "type";
  for (const char* key : kMainKeywords) {
    if (node.Has(key)) main = key;
  }
  for (const auto& [key, value] : node.json.get_ref<const Json::object_t&>()) {
    // Anywhere else, $id would change what a $ref means.
    if (key == main || IsAnnotation(key) || (key == "$id" && is_root)) continue;
    if (TypeOfKeyword(key) ? main == "type"
                           : IsOneOf(main, {"const", "enum"}) && IsOneOf(key, {"const", "type"})) {
      continue;
    }
    const bool known =
        TypeOfKeyword(key) || IsOneOf(key, {"type", "const", "enum", "allOf", "oneOf", "anyOf"});
    return node.Error("has the keyword ", Printable(key), known ? " beside " + main : "",
                      ", which is not supported");
  }
  return main;
}

absl::StatusOr<std::vector<std::string>> TypesOf(const Node& node) {
  std::set<std::string> types;
  if (!node.Has("type")) {
    for (const auto& [key, value] : node.json.get_ref<const Json::object_t&>()) {
      if (const char* type = TypeOfKeyword(key)) types.insert(type);
    }
    return std::vector(types.begin(), types.end());
  }
  // Iterating over a string gives the string.
  for (const Json& type : node.json["type"]) {
    const std::string name = type.is_string() ? type.get<std::string>() : "";
    if (!IsOneOf(name, {"object", "array", "string", "integer", "number", "boolean", "null"})) {
      return node["type"].Error("holds ", Printable(type.dump()), ", which is not a type");
    }
    types.insert(name);
  }
  if (types.empty()) return node["type"].Error("must name a type");
  return std::vector(types.begin(), types.end());
}

}  // namespace nibble::schema
