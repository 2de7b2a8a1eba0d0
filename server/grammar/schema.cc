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

Json ReferenceTo(size_t index) { return {{"$ref", absl::StrCat(Text(kDefinitions), index)}}; }

// Makes one plain schema from any number of callers' documents.
class Simplifier {
 public:
  // A plain schema that stands for the document. `name` begins the paths in errors.
  absl::StatusOr<Json> Add(std::string_view text, const std::string& name, bool is_object = false) {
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
    Json& document = documents_.back();
    const auto has = [&](const char* key) { return document.contains(key); };
    if (is_object && document.is_object() && std::ranges::none_of(kMainKeywords, has)) {
      document.emplace("type", "object");
    }
    size_t next = definitions_.size();
    const Json reference = Define({documents_.back(), name});
    // One after another, so that a long chain of references takes no stack.
    for (; next < definitions_.size(); ++next) {
      if (!definitions_[next].plain.is_null()) continue;
      ASSIGN_OR_RETURN(Json plain, Plain(Node(definitions_[next].source)));
      definitions_[next].plain = std::move(plain);
    }
    if (is_object) objects_.emplace_back(name, reference);
    return reference;
  }

  absl::Status CountLiteral(size_t bytes) {
    if ((literal_bytes_ += bytes) <= kMaxLiteralBytes) return absl::OkStatus();
    return Invalid("the schema's names and its enum and const values have more than ",
                   kMaxLiteralBytes, " bytes");
  }

  absl::StatusOr<std::string> Finish(Json root) {
    RETURN_IF_ERROR(CheckRecursion(definitions_));
    for (const auto& [source, index] : exclusive_) {
      if (RequireTag(definitions_[index].plain["anyOf"], definitions_)) continue;
      return source.Error("is supported only for objects that a const tells apart; use anyOf");
    }
    for (const auto& [name, plain] : objects_) {
      if (!AllowsOnlyObjects(plain, definitions_)) return Invalid(name, " must describe an object");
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
    return ReferenceTo(entry->second);
  }

  absl::StatusOr<Json> Plain(const Node& node) {
    if (++subschemas_ > kMaxSubschemas) {
      return Invalid("the schema has more than ", kMaxSubschemas, " subschemas");
    }
    if (node.json == true) return Json::object();
    if (node.json == false) return node.Error("is false, which allows no value");
    if (!node.json.is_object()) return node.Error("must be a schema: an object or a boolean");

    ASSIGN_OR_RETURN(const std::string main, MainKeyword(node, &node.json == &documents_.back()));
    if (main == "$ref") {
      ASSIGN_OR_RETURN(const Node referent, Referent(node[main]));
      return Define(referent);
    }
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

  absl::StatusOr<Node> Referent(const Node& node) const {
    const std::string uri = node.json.is_string() ? node.json.get<std::string>() : "";
    if (!uri.starts_with('#')) return node.Error("must begin with #: other documents are not read");
    try {
      const Json::json_pointer pointer(PercentDecoded(uri.substr(1)));
      return Node{documents_.back().at(pointer), name_ + Printable(uri.substr(1))};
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
      if (keyword == "oneOf") {  // It gets a place of its own, where Finish can change it.
        exclusive_.emplace_back(list, definitions_.size());
        definitions_.push_back({list, AnyOf(std::move(options))});
        return ReferenceTo(definitions_.size() - 1);
      }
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

  // The few names that an object may have, or null if it may have any.
  absl::StatusOr<Json> AllowedNames(const Node& object) {
    if (!object.Has("propertyNames")) return Json();
    const Node node = object["propertyNames"];
    ASSIGN_OR_RETURN(Json names, Plain(node));
    if (node.Has("$ref")) {
      ASSIGN_OR_RETURN(names, Plain(Referent(node["$ref"]).value()));
    }
    if (names.empty() || names == Json{{"type", "string"}}) return Json();
    if (names.contains("enum") && !object.Has("properties")) return names["enum"];
    return node.Error("is supported only if it allows every string, or as an enum in place of ",
                      "properties");
  }

  // An object that lists properties gets no others, which could repeat a name with another type.
  absl::StatusOr<Json> Object(const Node& node) {
    ASSIGN_OR_RETURN(const Json allowed, AllowedNames(node));
    ASSIGN_OR_RETURN(Json others, Others(node, "additionalProperties"));
    Json properties = Json::object(), required = Json::array();
    for (const Json& name : allowed) {
      if (!name.is_string() || others == false) continue;
      ASSIGN_OR_RETURN(properties[name.get<std::string>()], Others(node, "additionalProperties"));
    }
    if (!allowed.is_null()) others = false;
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
    const size_t optional = properties.size() - names.size();
    if ((optional_squares_ += optional * optional) > kMaxOptionalSquares) {
      return node.Error("has ", optional, " optional properties, but the squares of all objects' ",
                        "counts of them may add up to ", kMaxOptionalSquares, " at most");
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
  std::vector<std::pair<Node, size_t>> exclusive_;     // Each oneOf, and its definition.
  std::vector<std::pair<std::string, Json>> objects_;  // The documents that must be, by name.
  size_t bytes_ = 0, literal_bytes_ = 0, optional_squares_ = 0;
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

    const bool unspecified = parameters.empty() || parameters == "{}";
    ASSIGN_OR_RETURN(const Json arguments,
                     simplifier.Add(unspecified ? R"({"properties": {}})" : parameters,
                                    schema::Printable(name) + "#", /*is_object=*/true));
    calls.push_back({{"type", "object"},
                     {"properties", {{"name", {{"const", name}}}, {"arguments", arguments}}},
                     {"required", Json::array({"name", "arguments"})}});
  }
  Json call = schema::AnyOf(std::move(calls));
  Json forms = Json::array();
  if (format.alone) forms += call;
  if (format.several) forms += {{"type", "array"}, {"items", std::move(call)}, {"minItems", 1}};
  return simplifier.Finish(schema::AnyOf(std::move(forms)));
}

}  // namespace nibble
