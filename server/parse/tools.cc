#include "server/parse/tools.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "server/parse/json_text.h"

namespace nibble {
namespace {

using Json = nlohmann::json;

// These bound the work for one property, however its schema refers to itself.
constexpr int kMaxVisits = 64;
constexpr size_t kMaxReferenceBytes = 256;

unsigned TypeNamed(const Json& name) {
  if (name == "string") return kJsonString;
  if (name == "integer" || name == "number") return kJsonNumber;
  if (name == "boolean") return kJsonBoolean;
  if (name == "null") return kJsonNull;
  if (name == "array") return kJsonArray;
  return name == "object" ? kJsonObject : kAnyJson;
}

// Finds the types that a schema allows. Whatever it does not understand allows all.
class TypeFinder {
 public:
  explicit TypeFinder(const Json& root) : root_(root) {}

  unsigned Of(const Json& schema) {
    if (++visits_ > kMaxVisits || !schema.is_object()) return kAnyJson;
    const auto of_value = [](const Json& value) { return TypeNamed(value.type_name()); };
    if (schema.contains("type")) return Union(schema["type"], TypeNamed);
    if (schema.contains("const")) return of_value(schema["const"]);
    if (schema.contains("enum")) return Union(schema["enum"], of_value);
    if (schema.contains("$ref")) return OfReference(schema["$ref"]);
    for (const char* key : {"anyOf", "oneOf", "allOf"}) {
      if (schema.contains(key)) return Union(schema[key], [&](const Json& s) { return Of(s); });
    }
    return kAnyJson;
  }

 private:
  // Over the first items of a list. A single value iterates as a list of itself.
  static unsigned Union(const Json& list, const std::function<unsigned(const Json&)>& types_of) {
    unsigned types = 0;
    int items = 0;
    for (auto item = list.begin(); item != list.end() && items++ < kMaxVisits; ++item) {
      types |= types_of(*item);
    }
    return types;
  }

  unsigned OfReference(const Json& reference) {
    const auto* text = reference.get_ptr<const std::string*>();
    if (!text || !text->starts_with('#') || text->size() > kMaxReferenceBytes) return kAnyJson;
    try {
      return Of(root_.at(Json::json_pointer(text->substr(1))));
    } catch (const Json::exception&) {
      return kAnyJson;
    }
  }

  const Json& root_;
  int visits_ = 0;
};

Tool MakeTool(std::string_view parameters) {
  Tool tool{.parameters = std::string(parameters)};
  if (parameters.empty()) return tool;
  const Json schema = Json::parse(parameters);
  const auto properties = schema.find("properties");
  if (properties == schema.end() || !properties->is_object()) return tool;
  for (const auto& property : properties->items()) {
    tool.types[property.key()] = TypeFinder(schema).Of(property.value());
  }
  return tool;
}

}  // namespace

absl::StatusOr<Tools> ReadTools(std::string_view text) {
  Tools tools;
  if (text.empty()) return tools;
  if (!Trimmed(text).starts_with('[') || !IsJson(text))
    return Invalid("tools must be a JSON array");
  for (const std::string_view item : JsonItems(Trimmed(text))) {
    const std::string field = absl::StrCat("tools[", tools.size(), "]");
    const std::string_view function = JsonMember(item, "function");
    std::string name = JsonString(JsonMember(function, "name")).value_or("");
    if (name.empty()) return Invalid(field, " must be a function with a name");
    const std::string_view parameters = JsonMember(function, "parameters");
    if (!parameters.empty() && !parameters.starts_with('{')) {
      return Invalid("the parameters of ", field, " must be a JSON Schema, which is an object");
    }
    if (!tools.emplace(std::move(name), MakeTool(parameters)).second) {
      return Invalid(field, " has the name of an earlier tool");
    }
  }
  return tools;
}

}  // namespace nibble
