#include "server/grammar/schema/type_keywords.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "server/grammar/schema/formats.h"
#include "server/grammar/text/regex.h"

namespace nibble::grammar {
namespace {

absl::Status ReadCount(const Source& schema, const char* key, int& count) {
  const Json* json = schema.json.Find(key);
  if (!json) return absl::OkStatus();
  if (json->kind != Json::kNumber || !json->number.is_integer() || json->number.is_negative()) {
    return schema[key].Error("must be an integer that is not negative");
  }
  constexpr int kLongerThanAnyAnswer = 1 << 30;
  if (absl::SimpleAtoi(json->number.ToString(), &count) && count < kLongerThanAnyAnswer) {
    return absl::OkStatus();
  }
  count = kUnlimited;
  if (std::string_view(key).starts_with("max")) return absl::OkStatus();
  return schema[key].Error("must be less than ", kLongerThanAnyAnswer);
}

absl::Status Expect(const Source& schema, const char* key, Json::Kind kind, const char* name) {
  const Json* json = schema.json.Find(key);
  return !json || json->kind == kind ? absl::OkStatus() : schema[key].Error("must be ", name);
}

bool IsBoolean(const Json* json) {
  return json && (json->kind == Json::kTrue || json->kind == Json::kFalse);
}

bool IsTrue(const Json* json) { return json && json->kind == Json::kTrue; }

absl::StatusOr<std::set<std::string>> TypesOf(const Source& schema) {
  const std::set<std::string> all = {"null",   "boolean", "integer", "number",
                                     "string", "array",   "object"};
  const Json* type = schema.json.Find("type");
  if (!type) return all;
  std::vector<const Json*> names;
  if (type->kind != Json::kArray) names.push_back(type);
  for (const JsonPtr& item : type->items) names.push_back(item.get());
  if (names.empty()) return schema["type"].Error("must name a type");
  std::set<std::string> types;
  for (const Json* name : names) {
    if (!all.contains(name->text)) {
      return schema["type"].Error("holds \"", Printable(name->text), "\", which is not a type");
    }
    types.insert(name->text);
  }
  return types;
}

}  // namespace

bool TypeKeywords::AppearIn(const Json& schema) {
  static const auto* const keywords = new std::set<std::string_view>{"type",
                                                                     "minimum",
                                                                     "maximum",
                                                                     "exclusiveMinimum",
                                                                     "exclusiveMaximum",
                                                                     "multipleOf",
                                                                     "minLength",
                                                                     "maxLength",
                                                                     "pattern",
                                                                     "format",
                                                                     "items",
                                                                     "prefixItems",
                                                                     "unevaluatedItems",
                                                                     "minItems",
                                                                     "maxItems",
                                                                     "uniqueItems",
                                                                     "contains",
                                                                     "properties",
                                                                     "patternProperties",
                                                                     "additionalProperties",
                                                                     "unevaluatedProperties",
                                                                     "required",
                                                                     "propertyNames",
                                                                     "minProperties",
                                                                     "maxProperties"};
  return std::ranges::any_of(schema.members,
                             [](const auto& member) { return keywords->contains(member.first); });
}

absl::StatusOr<Shapes> TypeKeywords::Read(const Source& schema, const Subschema& subschema) {
  ASSIGN_OR_RETURN(const std::set<std::string> types, TypesOf(schema));
  Shapes shapes;
  if (types.contains("null")) shapes.push_back({ConstantShape{Json::kNull}});
  if (types.contains("boolean")) {
    shapes.insert(shapes.end(), {{ConstantShape{Json::kFalse}}, {ConstantShape{Json::kTrue}}});
  }
  if (types.contains("number") || types.contains("integer")) {
    ASSIGN_OR_RETURN(shapes.emplace_back().values, Numbers(schema, !types.contains("number")));
  }
  if (types.contains("string")) {
    ASSIGN_OR_RETURN(shapes.emplace_back().values, Strings(schema));
  }
  if (types.contains("array")) {
    ASSIGN_OR_RETURN(shapes.emplace_back().values, Arrays(schema, subschema));
  }
  if (types.contains("object")) {
    ASSIGN_OR_RETURN(shapes.emplace_back().values, Objects(schema, subschema));
  }
  return shapes;
}

absl::StatusOr<NumberSet> TypeKeywords::Numbers(const Source& schema, bool integers) {
  NumberSet numbers;
  for (const bool is_low : {true, false}) {
    const char* plain = is_low ? "minimum" : "maximum";
    const char* exclusive = is_low ? "exclusiveMinimum" : "exclusiveMaximum";
    // In draft 4 the second keyword is a Boolean that qualifies the first.
    const Json* qualifier = schema.json.Find(exclusive);
    for (const char* key : {plain, exclusive}) {
      if (!schema.Has(key) || (key == exclusive && IsBoolean(qualifier))) continue;
      RETURN_IF_ERROR(Expect(schema, key, Json::kNumber, "a number"));
      const Bound bound{schema.json.Find(key)->number, key == exclusive || IsTrue(qualifier)};
      if (is_low) numbers.low = Higher(numbers.low, bound);
      if (!is_low) numbers.high = Lower(numbers.high, bound);
    }
  }
  if (const Json* step = schema.json.Find("multipleOf")) {
    if (step->number < SmallestMagnitude()) return schema["multipleOf"].Error("must be above 0");
    numbers.step = step->number;
  }
  if (integers) {
    const Decimal one("1", 0);
    numbers.step = Decimal::LeastCommonMultiple(numbers.step.value_or(one), one);
    numbers.notation =
        is_draft4_ ? NumberSet::Notation::kDigitsOnly : NumberSet::Notation::kInteger;
  }
  return numbers;
}

absl::StatusOr<DfaPtr> TypeKeywords::Pattern(const std::string& pattern, const Source& place) {
  DfaPtr& dfa = patterns_[pattern];
  if (dfa) return dfa;
  absl::StatusOr<DfaPtr> compiled = CompileRegex(pattern, Anchoring::kAnywhere, graph_.budget());
  if (compiled.ok()) return dfa = *std::move(compiled);
  return absl::Status(compiled.status().code(), place.Error(compiled.status().message()).message());
}

absl::StatusOr<StringShape> TypeKeywords::Strings(const Source& schema) {
  StringShape strings;
  RETURN_IF_ERROR(ReadCount(schema, "minLength", strings.min_length));
  RETURN_IF_ERROR(ReadCount(schema, "maxLength", strings.max_length));
  RETURN_IF_ERROR(Expect(schema, "pattern", Json::kString, "a string"));
  if (const Json* pattern = schema.json.Find("pattern")) {
    ASSIGN_OR_RETURN(strings.dfa, Pattern(pattern->text, schema["pattern"]));
  }
  const Json* name = schema.json.Find("format");
  if (const TextSet* format = name ? FindFormat(name->text) : nullptr) {
    strings.dfa =
        Dfa::Combine(Dfa::Operation::kIntersection, format->dfa, strings.dfa, graph_.budget());
    strings.max_length = std::min(strings.max_length, format->max_length);
  }
  return strings;
}

absl::StatusOr<ArrayShape> TypeKeywords::Arrays(const Source& schema, const Subschema& subschema) {
  ArrayShape array;
  RETURN_IF_ERROR(ReadCount(schema, "minItems", array.min_items));
  RETURN_IF_ERROR(ReadCount(schema, "maxItems", array.max_items));
  const Json* unique = schema.json.Find("uniqueItems");
  if (unique && !IsBoolean(unique)) return schema["uniqueItems"].Error("must be true or false");
  array.unique = IsTrue(unique);

  // Before draft 2020-12, a tuple was a list under `items`.
  const bool old_tuple = schema.Has("items") && schema.json.Find("items")->kind == Json::kArray;
  if (old_tuple && schema.Has("prefixItems")) {
    return schema["items"].Error("must not be an array beside prefixItems");
  }
  RETURN_IF_ERROR(Expect(schema, "prefixItems", Json::kArray, "an array"));
  if (const char* key = old_tuple ? "items" : "prefixItems"; schema.Has(key)) {
    const Source list = schema[key];
    for (size_t i = 0; i < list.json.items.size(); ++i)
      array.prefix.push_back(subschema(list.At(i)));
  }
  for (const char* key : {old_tuple ? "additionalItems" : "items", "unevaluatedItems"}) {
    if (!schema.Has(key)) continue;
    array.rest = subschema(schema[key]);
    break;
  }
  if (schema.Has("contains")) {
    if (schema.Has("maxContains")) return schema["maxContains"].Error("is not supported");
    array.wanted = subschema(schema["contains"]);
    array.min_wanted = 1;
    RETURN_IF_ERROR(ReadCount(schema, "minContains", array.min_wanted));
  }
  return array;
}

absl::StatusOr<ObjectShape> TypeKeywords::Objects(const Source& schema,
                                                  const Subschema& subschema) {
  ObjectShape object;
  RETURN_IF_ERROR(ReadCount(schema, "minProperties", object.min_properties));
  RETURN_IF_ERROR(ReadCount(schema, "maxProperties", object.max_properties));
  RETURN_IF_ERROR(Expect(schema, "properties", Json::kObject, "an object"));
  RETURN_IF_ERROR(Expect(schema, "patternProperties", Json::kObject, "an object"));
  if (schema.Has("propertyNames")) object.names = subschema(schema["propertyNames"]);

  std::vector<DfaPtr> patterns;
  if (schema.Has("patternProperties")) {
    const Source listed = schema["patternProperties"];
    for (const auto& [pattern, unused] : listed.json.members) {
      ASSIGN_OR_RETURN(patterns.emplace_back(), Pattern(pattern, listed[pattern]));
      object.constraints.push_back({{patterns.back()}, false, subschema(listed[pattern])});
    }
  }
  if (schema.Has("properties")) {
    const Source listed = schema["properties"];
    for (const auto& [key, value] : listed.json.members) {
      if (!graph_.budget().ok()) break;
      ObjectShape::Property& property = graph_.Mention(object, key);
      property.value = graph_.And(property.value, subschema(listed[key]));
      property.required = IsTrue(value->Find("required"));  // This is how draft 3 says it.
      object.lists_properties = true;
    }
  }
  for (const char* key : {"additionalProperties", "unevaluatedProperties"}) {
    if (!schema.Has(key)) continue;
    object.constraints.push_back({std::move(patterns), true, subschema(schema[key])});
    object.speaks_of_others = true;
    break;
  }
  if (const Json* required = schema.json.Find("required"); required && !IsBoolean(required)) {
    RETURN_IF_ERROR(Expect(schema, "required", Json::kArray, "an array of strings"));
    for (const JsonPtr& key : required->items) {
      if (key->kind != Json::kString)
        return schema["required"].Error("must be an array of strings");
      graph_.Mention(object, key->text).required = true;
    }
  }
  return object;
}

Shapes TypeKeywords::Exactly(std::span<const JsonPtr> values, const std::string& place) {
  const auto node_of = [&](const JsonPtr& value) {
    return graph_.Add({SchemaGraph::Node::kShapes, {}, Exactly({&value, 1}, place), place});
  };
  Shapes shapes;
  std::set<std::string> words;
  std::set<Decimal> numbers;
  for (const JsonPtr& value : values) {
    if (!graph_.budget().Spend(12)) break;
    if (value->kind == Json::kString) {
      words.insert(value->text);
    } else if (value->kind == Json::kNumber) {
      numbers.insert(value->number);
    } else if (value->kind == Json::kArray) {
      ArrayShape array{.rest = kNothing, .min_items = static_cast<int>(value->items.size())};
      for (const JsonPtr& item : value->items) array.prefix.push_back(node_of(item));
      shapes.push_back({std::move(array)});
    } else if (value->kind == Json::kObject) {
      ObjectShape object{.constraints = {{{}, true, kNothing}}};
      for (const auto& [key, part] : value->members) object.properties[key] = {node_of(part), true};
      shapes.push_back({std::move(object)});
    } else {
      shapes.push_back({ConstantShape{value->kind}});
    }
  }
  if (!words.empty()) {
    shapes.push_back(
        {StringShape{std::make_shared<std::vector<std::string>>(words.begin(), words.end())}});
  }
  if (!numbers.empty()) shapes.push_back({NumberSet{std::vector(numbers.begin(), numbers.end())}});
  return shapes;
}

}  // namespace nibble::grammar
