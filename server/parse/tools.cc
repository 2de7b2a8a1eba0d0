#include "server/parse/tools.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "server/parse/json_text.h"

namespace nibble {
namespace {

using Json = nlohmann::json;

// These bound the work for one property, however its schema refers to itself.
constexpr int kMaxVisits = 64;
constexpr size_t kMaxReferenceBytes = 256;

unsigned TypeNamed(const Json& name) {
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
    return &root.at(Json::json_pointer(text->substr(1)));
  } catch (const Json::exception&) {
    return nullptr;
  }
}

// Finds the types that a schema allows. Whatever it does not understand allows all.
class TypeFinder {
 public:
  explicit TypeFinder(const Json& root) : root_(root) {}

  unsigned Of(const Json& schema) {
    if (++visits_ > kMaxVisits || !schema.is_object()) return kAnyJson;
    const auto of_value = [](const Json& value) { return TypeNamed(value.type_name()); };
    const auto of_schema = [this](const Json& part) { return Of(part); };
    const auto excluded_by = [this](const Json& part) { return ~Of(part); };
    unsigned types = kAnyJson;
    if (schema.contains("type")) types &= Union(schema["type"], TypeNamed);
    if (schema.contains("const")) types &= of_value(schema["const"]);
    if (schema.contains("enum")) types &= Union(schema["enum"], of_value);
    if (const Json* referent = Referent(schema, root_)) types &= Of(*referent);
    if (schema.contains("anyOf")) types &= Union(schema["anyOf"], of_schema);
    if (schema.contains("oneOf")) types &= Union(schema["oneOf"], of_schema);
    if (schema.contains("allOf")) types &= ~Union(schema["allOf"], excluded_by);
    if (schema.contains("nullable") && schema["nullable"] == true) types |= kJsonNull;
    return types;
  }

 private:
  // Over the first and the last items of a list, since a long enum may end with null. A single
  // value iterates as a list of itself.
  static unsigned Union(const Json& list, const std::function<unsigned(const Json&)>& types_of) {
    unsigned types = 0;
    int items = 0;
    for (auto item = list.begin(); item != list.end() && items++ < kMaxVisits; ++item) {
      types |= types_of(*item);
    }
    return items > kMaxVisits ? types | types_of(list.back()) : types;
  }

  const Json& root_;
  int visits_ = 0;
};

// Adds the properties of `schema`, and those of the schemas that it is made of.
void AddProperties(const Json& schema, const Json& root, std::set<const Json*>& seen, Tool& tool) {
  if (!schema.is_object() || seen.size() >= kMaxVisits || !seen.insert(&schema).second) return;
  if (const auto listed = schema.find("properties");
      listed != schema.end() && listed->is_object()) {
    for (const auto& property : listed->items()) {
      tool.types[property.key()] |= TypeFinder(root).Of(property.value());
    }
  }
  if (const Json* referent = Referent(schema, root)) AddProperties(*referent, root, seen, tool);
  for (const char* keyword : {"allOf", "anyOf", "oneOf"}) {
    if (!schema.contains(keyword)) continue;
    for (const Json& part : schema[keyword]) AddProperties(part, root, seen, tool);
  }
}

void FindTypes(Tool& tool) {
  const Json schema = Json::parse(tool.parameters);
  std::set<const Json*> seen;
  AddProperties(schema, schema, seen, tool);
  unsigned others = 0;
  if (const auto rest = schema.find("additionalProperties");
      rest != schema.end() && *rest != false) {
    others = TypeFinder(schema).Of(*rest);
  }
  if (const auto patterns = schema.find("patternProperties"); patterns != schema.end()) {
    for (const Json& part : *patterns) others |= TypeFinder(schema).Of(part);
  }
  if (others != 0) tool.other_types = others;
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
  if (tool.parameters.starts_with('{')) {
    FindTypes(tool);
    return tool;
  }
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
  for (const std::string_view item : JsonItems(Trimmed(text))) {
    const int index = static_cast<int>(tools.size());
    const std::string_view function = JsonMember(item, "function");
    std::string name = JsonString(JsonMember(function, "name")).value_or("");
    if (name.empty()) return Invalid("tools[", index, "] must be a function with a name");
    ASSIGN_OR_RETURN(Tool tool, ReadTool(item, function, index));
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
