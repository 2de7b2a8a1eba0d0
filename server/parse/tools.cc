#include "server/parse/tools.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "server/parse/json_text.h"
#include "server/parse/value_reader.h"

namespace nibble {
namespace {

using Json = nlohmann::json;

// These bound the work for one tool, however its schema refers to itself.
constexpr int kMaxDepth = 64;
constexpr size_t kMaxObjectParts = 64;
constexpr size_t kMaxReferenceBytes = 256;
// Each schema is read once, so only joining the strings of enums can take more than linear time. A
// request may copy this many bytes of them.
constexpr size_t kMaxJoinedBytes = 4 << 20;

unsigned TypeNamed(std::string_view name) {
  if (name == "string") return kJsonString;
  if (name == "integer") return kJsonInteger;
  if (name == "number") return kJsonNumber;
  if (name == "boolean") return kJsonBoolean;
  if (name == "null") return kJsonNull;
  if (name == "array") return kJsonArray;
  return name == "object" ? kJsonObject : kAnyJson;
}

// The schema that the $ref of `schema` names, or null.
const Json* Referent(const Json& schema, const Json& root) {
  const auto reference = schema.find("$ref");
  const auto* text = reference == schema.end() ? nullptr : reference->get_ptr<const std::string*>();
  if (!text || !text->starts_with('#') || text->size() > kMaxReferenceBytes) return nullptr;
  try {
    const Json::json_pointer pointer(text->substr(1));
    return root.contains(pointer) ? &root.at(pointer) : nullptr;
  } catch (const Json::exception&) {
    return nullptr;
  }
}

// Finds the types that the parts of one schema allow. Whatever it does not understand allows all.
class TypeFinder {
 public:
  // `bytes_left` is the request's budget for joining strings.
  TypeFinder(const Json& root, size_t& bytes_left) : root_(root), bytes_left_(bytes_left) {}

  ValueTypes Of(const Json& schema, int depth = 0) {
    if (depth > kMaxDepth || !schema.is_object()) return {};
    // A schema that refers to itself finds this entry, which still allows all.
    const auto [known, is_new] = known_.try_emplace(&schema);
    if (!is_new) return known->second;

    // A single value iterates as a list of itself.
    const auto each = [&](const char* keyword, const auto& types_of) {
      std::vector<ValueTypes> found;
      for (const Json& item : schema[keyword]) found.push_back(types_of(item));
      return found;
    };
    const auto of_schema = [&](const Json& part) { return Of(part, depth + 1); };
    std::vector<ValueTypes> parts;
    if (schema.contains("allOf")) parts = each("allOf", of_schema);
    if (schema.contains("type")) parts.push_back(AnyOf(each("type", OfName)));
    if (schema.contains("const")) parts.push_back(OfValue(schema["const"]));
    if (schema.contains("enum")) parts.push_back(AnyOf(each("enum", OfValue)));
    if (const Json* referent = Referent(schema, root_)) parts.push_back(of_schema(*referent));
    for (const char* keyword : {"anyOf", "oneOf"}) {
      if (schema.contains(keyword)) parts.push_back(AnyOf(each(keyword, of_schema)));
    }
    ValueTypes types{.strings = JoinStrings(parts)};
    for (const ValueTypes& part : parts) types.json &= part.json;
    if (schema.contains("nullable") && schema["nullable"] == true) types.json |= kJsonNull;
    return known_[&schema] = types;
  }

  ValueTypes AnyOf(const std::vector<ValueTypes>& options) {
    ValueTypes types{0, JoinStrings(options)};
    for (const ValueTypes& option : options) types.json |= option.json;
    return types;
  }

 private:
  using Strings = ValueTypes::Strings;

  static ValueTypes OfName(const Json& name) {
    return {name.is_string() ? TypeNamed(name.get_ref<const std::string&>()) : kAnyJson};
  }

  static ValueTypes OfValue(const Json& value) {
    const auto* text = value.get_ptr<const std::string*>();
    if (!text || !IsJson(FromPython(Trimmed(*text)))) return {TypeNamed(value.type_name())};
    return {kJsonString, std::make_shared<const Strings>(Strings{*text})};
  }

  // One part's strings are shared rather than copied.
  std::shared_ptr<const Strings> JoinStrings(const std::vector<ValueTypes>& parts) {
    std::shared_ptr<const Strings> first;
    Strings joined;
    constexpr size_t kStringOverheadBytes = 32;
    const auto copy = [&](const Strings& strings) {
      for (auto text = strings.begin(); text != strings.end() && bytes_left_ > 0; ++text) {
        bytes_left_ -= std::min(bytes_left_, kStringOverheadBytes + text->size());
        joined.insert(*text);
      }
    };
    for (const ValueTypes& part : parts) {
      if (!first) first = part.strings;
      if (part.strings && part.strings != first) copy(*part.strings);
    }
    if (joined.empty()) return first;
    copy(*first);
    return std::make_shared<const Strings>(std::move(joined));
  }

  const Json& root_;
  size_t& bytes_left_;
  std::unordered_map<const Json*, ValueTypes> known_;
};

// Adds the properties of `schema`, and those of the schemas that it is made of.
void AddProperties(const Json& schema, const Json& root, TypeFinder& finder,
                   std::set<const Json*>& seen, Tool& tool) {
  if (!schema.is_object() || seen.size() >= kMaxObjectParts || !seen.insert(&schema).second) return;
  if (const auto listed = schema.find("properties");
      listed != schema.end() && listed->is_object()) {
    for (const auto& property : listed->items()) {
      const ValueTypes types = finder.Of(property.value());
      const auto [entry, is_new] = tool.types.emplace(property.key(), types);
      if (!is_new) entry->second = finder.AnyOf({entry->second, types});
    }
  }
  if (const Json* referent = Referent(schema, root)) {
    AddProperties(*referent, root, finder, seen, tool);
  }
  for (const char* keyword : {"allOf", "anyOf", "oneOf"}) {
    if (!schema.contains(keyword)) continue;
    for (const Json& part : schema[keyword]) AddProperties(part, root, finder, seen, tool);
  }
}

void FindTypes(Tool& tool, size_t& bytes_left) {
  const Json schema = Json::parse(tool.parameters);
  TypeFinder finder(schema, bytes_left);
  std::set<const Json*> seen;
  AddProperties(schema, schema, finder, seen, tool);
  std::vector<ValueTypes> others;
  if (const auto rest = schema.find("additionalProperties");
      rest != schema.end() && *rest != false) {
    others.push_back(finder.Of(*rest));
  }
  if (const auto patterns = schema.find("patternProperties"); patterns != schema.end()) {
    for (const Json& part : *patterns) others.push_back(finder.Of(part));
  }
  if (const ValueTypes types = finder.AnyOf(others); types.json != 0) tool.other_types = types;
}

absl::StatusOr<Tool> ReadTool(std::string_view item, std::string_view function, int index) {
  Tool tool{.index = index, .parameters = std::string(JsonMember(function, "parameters"))};
  for (const std::string_view strict :
       {JsonMember(function, "strict"), JsonMember(item, "strict")}) {
    if (!strict.empty() && strict != "true" && strict != "false") {
      return Invalid("strict of tools[", index, "] must be true or false");
    }
    tool.strict |= strict == "true";
  }
  if (tool.parameters.starts_with('{')) return tool;
  if (!tool.parameters.empty()) {
    return Invalid("the parameters of tools[", index,
                   "] must be a JSON Schema, which is an object");
  }
  // The tool would silently be taken for one without arguments.
  for (const char* key : {"Parameters", "parameter", "params", "arguments", "input_schema",
                          "inputSchema", "schema", "properties"}) {
    if (JsonMember(function, key).empty()) continue;
    return Invalid("tools[", index, "].function has ", key, ", but its schema must be parameters");
  }
  if (JsonMember(item, "parameters").empty()) return tool;
  return Invalid("tools[", index, "].parameters must be inside its function");
}

}  // namespace

absl::StatusOr<Tools> ReadTools(std::string_view text) {
  Tools tools;
  if (text.empty()) return tools;
  if (!Trimmed(text).starts_with('[') || !IsJson(text)) {
    return Invalid("tools must be a JSON array");
  }
  size_t bytes_left = kMaxJoinedBytes;
  for (const std::string_view item : JsonItems(Trimmed(text))) {
    const int index = static_cast<int>(tools.size());
    const std::string_view function = JsonMember(item, "function");
    std::string name = JsonString(JsonMember(function, "name")).value_or("");
    if (name.empty()) return Invalid("tools[", index, "] must be a function with a name");
    ASSIGN_OR_RETURN(Tool tool, ReadTool(item, function, index));
    if (!tool.parameters.empty()) FindTypes(tool, bytes_left);
    if (!tools.emplace(std::move(name), std::move(tool)).second) {
      return Invalid("tools[", index, "] has the name of an earlier tool");
    }
  }
  return tools;
}

bool IsPlausibleToolName(std::string_view name) {
  const auto fits = [](char byte) {
    return absl::ascii_isalnum(byte) ||
           std::string_view("_.:/-").find(byte) != std::string_view::npos;
  };
  return !name.empty() && name.size() <= 128 && std::ranges::all_of(name, fits);
}

}  // namespace nibble
