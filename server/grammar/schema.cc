#include "server/grammar/schema.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "server/grammar/limits.h"
#include "server/grammar/schema_parts.h"
#include "server/text/utf8.h"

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

// The keyword that decides how a node is read: one that allows no others beside it, or "type".
absl::StatusOr<std::string> MainKeyword(const Node& node, bool is_root) {
  std::string main = "type";
  for (const char* key : {"const", "enum", "allOf", "oneOf", "anyOf", "$ref"}) {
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

// Those that the node names, or else those that its keywords are about.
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

// Before parsing, because copying and printing JSON recurse.
int Depth(std::string_view text) {
  int depth = 0, deepest = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\\')
      ++i;
    else if (text[i] == '"')
      quoted = !quoted;
    else if (!quoted && (text[i] == '[' || text[i] == '{'))
      deepest = std::max(deepest, ++depth);
    else if (!quoted && (text[i] == ']' || text[i] == '}'))
      --depth;
  }
  return deepest;
}

std::string PercentDecoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool escape = text[i] == '%' && i + 2 < text.size() &&
                        absl::ascii_isxdigit(text[i + 1]) && absl::ascii_isxdigit(text[i + 2]);
    decoded += escape ? absl::HexStringToBytes(Text(text.substr(i + 1, 2)))[0] : text[i];
    if (escape) i += 2;
  }
  return decoded;
}

Json AnyOf(Json options) {
  return options.size() == 1 ? std::move(options[0]) : Json{{"anyOf", std::move(options)}};
}

// Makes one plain schema from any number of callers' documents.
class Simplifier {
 public:
  // A plain schema that stands for the document. `name` begins the paths in errors.
  absl::StatusOr<Json> Add(std::string_view text, const std::string& name) {
    if ((bytes_ += text.size()) > kMaxSchemaBytes) {
      return Invalid("the schema has ", bytes_, " bytes or more, and the limit is ",
                     kMaxSchemaBytes);
    }
    if (Depth(text) > kMaxSchemaDepth) {
      return Invalid(name, " is nested more than ", kMaxSchemaDepth, " deep");
    }
    try {
      documents_.push_back(Json::parse(text));
    } catch (const Json::parse_error& error) {
      return Invalid(name, " is not valid JSON at byte ", error.byte);
    } catch (const Json::out_of_range&) {
      return Invalid(name, " holds a number that is too large");
    }
    name_ = name;
    size_t next = definitions_.size();
    const Json reference = Define({documents_.back(), name});
    // One after another, so that a long chain of references takes no stack.
    for (; next < definitions_.size(); ++next) {
      ASSIGN_OR_RETURN(Json plain, Plain(Node(definitions_[next].source)));
      definitions_[next].plain = std::move(plain);
    }
    return reference;
  }

  absl::Status CountLiteral(size_t bytes) {
    if ((literal_bytes_ += bytes) <= kMaxLiteralBytes) return absl::OkStatus();
    return Invalid("the schema's names and its enum and const values have more than ",
                   kMaxLiteralBytes, " bytes");
  }

  absl::StatusOr<std::string> Finish(Json root) {
    RETURN_IF_ERROR(CheckRecursion(definitions_));
    for (const auto& [source, options] : exclusive_) {
      if (AreTagged(options, definitions_)) continue;
      return source.Error("is supported only for objects that a required const tells apart; ",
                          "use anyOf");
    }
    for (size_t i = 0; i < definitions_.size(); ++i) {
      root["$defs"][std::to_string(i)] = std::move(definitions_[i].plain);
    }
    return root.dump();
  }

 private:
  Json Define(const Node& node) {
    const auto [entry, is_new] = indices_.emplace(&node.json, definitions_.size());
    if (is_new) definitions_.push_back({node});
    return {{"$ref", absl::StrCat(Text(kDefinitions), entry->second)}};
  }

  absl::StatusOr<Json> Plain(const Node& node) {
    if (++subschemas_ > kMaxSubschemas) {
      return Invalid("the schema has more than ", kMaxSubschemas, " subschemas");
    }
    if (node.json == true) return Json::object();
    if (node.json == false) return node.Error("is false, which allows no value");
    if (!node.json.is_object()) return node.Error("must be a schema: an object or a boolean");

    ASSIGN_OR_RETURN(const std::string main, MainKeyword(node, &node.json == &documents_.back()));
    if (main == "$ref") return Reference(node[main]);
    if (main.ends_with("Of")) return Combination(node[main], main);
    ASSIGN_OR_RETURN(const std::vector<std::string> types, TypesOf(node));
    if (main != "type") {
      ASSIGN_OR_RETURN(Json plain, PlainEnum(node, types));
      RETURN_IF_ERROR(CountLiteral(plain["enum"].dump().size()));
      return plain;
    }
    if (types.empty()) return Json::object();
    Json options = Json::array();
    for (const std::string& type : types) {
      ASSIGN_OR_RETURN(options.emplace_back(), OfType(node, type));
    }
    return AnyOf(std::move(options));
  }

  absl::StatusOr<Json> OfType(const Node& node, const std::string& type) {
    if (type == "object") return Object(node);
    if (type == "array") return Array(node);
    if (type == "string") return PlainString(node);
    if (type == "integer") return PlainInteger(node);
    if (type == "number") return PlainNumber(node);
    return Json{{"type", type}};
  }

  absl::StatusOr<Json> Reference(const Node& node) {
    const std::string uri = node.json.is_string() ? node.json.get<std::string>() : "";
    if (!uri.starts_with('#')) return node.Error("must begin with #: other documents are not read");
    try {
      const Json::json_pointer pointer(PercentDecoded(uri.substr(1)));
      return Define(
          {std::as_const(documents_.back()).at(pointer), name_ + Printable(uri.substr(1))});
    } catch (const Json::exception&) {
      return node.Error("names ", Printable(uri), ", which is not in the schema");
    }
  }

  absl::StatusOr<Json> Each(const Node& list) {
    if (!list.json.is_array()) return list.Error("must be an array");
    Json plain = Json::array();
    for (size_t i = 0; i < list.json.size(); ++i) {
      ASSIGN_OR_RETURN(plain.emplace_back(), Plain(list[i]));
    }
    return plain;
  }

  absl::StatusOr<Json> Combination(const Node& list, const std::string& keyword) {
    ASSIGN_OR_RETURN(Json options, Each(list));
    if (options.empty()) return list.Error("must not be empty");
    if (options.size() > 1) {
      if (keyword == "allOf") return list.Error("is supported only with a single schema");
      if (keyword == "oneOf") exclusive_.emplace_back(list, options);
    }
    return AnyOf(std::move(options));
  }

  // What a keyword such as `items` allows: false for nothing.
  absl::StatusOr<Json> Others(const Node& node, const char* key) {
    if (!node.Has(key)) return Plain({true, node.path});
    return node.json[key] == false ? Json(false) : Plain(node[key]);
  }

  absl::StatusOr<Json> Array(const Node& node) {
    // Before draft 2020-12, a tuple was a list under `items`.
    const bool old_tuple = node.Has("items") && node.json["items"].is_array();
    const char* prefix_key = old_tuple ? "items" : "prefixItems";
    const char* others_key = old_tuple ? "additionalItems" : "items";
    if (const char* other = old_tuple ? "prefixItems" : "additionalItems"; node.Has(other)) {
      return node[other].Error("does not go with this form of items");
    }
    Json plain = {{"type", "array"}, {"prefixItems", Json::array()}};
    RETURN_IF_ERROR(CopyCounts(node, "minItems", "maxItems", plain));
    if (node.Has(prefix_key)) {
      ASSIGN_OR_RETURN(plain["prefixItems"], Each(node[prefix_key]));
    }
    ASSIGN_OR_RETURN(plain["items"], Others(node, others_key));

    // A tuple is written whole, and with no more than it must have.
    const size_t tuple = std::min(plain["prefixItems"].size(), plain.value("maxItems", SIZE_MAX));
    const size_t least = std::max(tuple, plain.value("minItems", size_t{0}));
    plain["prefixItems"].get_ref<Json::array_t&>().resize(tuple);
    plain["minItems"] = least;
    if (tuple > 0 && !node.Has(others_key)) plain["maxItems"] = least;
    if (least > tuple && plain["items"] == false) {
      return node.Error("has a minItems above the items that it allows");
    }
    return plain;
  }

  // An object that lists properties gets no others, which could repeat a name with another type.
  absl::StatusOr<Json> Object(const Node& node) {
    if (node.Has("propertyNames")) {
      ASSIGN_OR_RETURN(const Json names, Plain(node["propertyNames"]));
      if (!names.empty() && names != Json{{"type", "string"}}) {
        return node["propertyNames"].Error("is supported only if it allows every string");
      }
    }
    ASSIGN_OR_RETURN(Json others, Others(node, "additionalProperties"));
    Json properties = Json::object(), required = Json::array();
    if (node.Has("properties")) {
      const Node listed = node["properties"];
      if (!listed.json.is_object()) return listed.Error("must be an object");
      for (const auto& [name, value] : listed.json.get_ref<const Json::object_t&>()) {
        RETURN_IF_ERROR(CountLiteral(name.size()));
        ASSIGN_OR_RETURN(properties[name], Plain(listed[name]));
      }
    }
    if (node.Has("required")) required = node.json["required"];
    const auto is_string = [](const Json& name) { return name.is_string(); };
    if (!required.is_array() || !std::all_of(required.begin(), required.end(), is_string)) {
      return node["required"].Error("must be an array of strings");
    }
    const auto names = required.get<std::set<std::string>>();
    for (const std::string& name : names) {
      if (properties.contains(name)) continue;
      if (others == false) {
        return node["required"].Error("names ", Printable(name), ", which is not allowed");
      }
      RETURN_IF_ERROR(CountLiteral(name.size()));
      ASSIGN_OR_RETURN(properties[name], Others(node, "additionalProperties"));
    }
    const bool open =
        properties.empty() && (node.Has("additionalProperties") || !node.Has("properties"));
    return Json{{"type", "object"},
                {"properties", std::move(properties)},
                {"required", names},
                {"additionalProperties", open ? std::move(others) : Json(false)}};
  }

  std::deque<Json> documents_;  // The last is the one being read.
  std::string name_;
  std::vector<Definition> definitions_;
  std::map<const Json*, size_t> indices_;
  std::vector<std::pair<Node, Json>> exclusive_;  // Each oneOf, and its plain options.
  size_t bytes_ = 0, literal_bytes_ = 0;
  int subschemas_ = 0;
};

}  // namespace

Node Node::operator[](const std::string& key) const {
  return {json[key], absl::StrCat(path, "/", Printable(key))};
}

Node Node::operator[](size_t index) const { return {json[index], absl::StrCat(path, "/", index)}; }

std::string Printable(std::string_view text) {
  constexpr size_t kMostBytes = 64;
  const std::string_view start = text.substr(0, ValidUtf8Bytes(text.substr(0, kMostBytes)));
  std::string quoted = Json(start).dump();
  return absl::StrCat(quoted.substr(1, quoted.size() - 2), start == text ? "" : "...");
}

}  // namespace nibble::schema

namespace nibble {

using schema::Json;

absl::StatusOr<std::string> PlainSchema(const JsonSchemaFormat& format) {
  schema::Simplifier simplifier;
  ASSIGN_OR_RETURN(Json root, simplifier.Add(format.schema, "#"));
  return simplifier.Finish(std::move(root));
}

absl::StatusOr<std::string> PlainSchema(const ToolCallFormat& format) {
  if (format.tools.empty()) return Invalid("there must be at least one tool");
  schema::Simplifier simplifier;
  Json calls = Json::array();
  for (const auto& [name, parameters] : format.tools) {
    if (ValidUtf8Bytes(name) < name.size()) return Invalid("a tool's name is not valid UTF-8");
    RETURN_IF_ERROR(simplifier.CountLiteral(name.size()));
    // Arguments are an object, even where the schema does not say so.
    const bool unspecified = parameters.empty() || parameters == "{}";
    ASSIGN_OR_RETURN(const Json arguments,
                     simplifier.Add(unspecified ? R"({"properties": {}})" : parameters,
                                    schema::Printable(name) + "#"));
    calls.push_back({{"type", "object"},
                     {"properties", {{"name", {{"const", name}}}, {"arguments", arguments}}},
                     {"required", Json::array({"name", "arguments"})}});
  }
  Json call = schema::AnyOf(std::move(calls));
  if (!format.several) return simplifier.Finish(std::move(call));
  return simplifier.Finish({{"type", "array"}, {"items", std::move(call)}, {"minItems", 1}});
}

}  // namespace nibble
