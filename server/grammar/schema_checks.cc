#include <algorithm>
#include <map>
#include <set>

#include "server/grammar/schema_parts.h"

namespace nibble::schema {
namespace {

size_t Target(const Json& reference) {
  return std::stoul(reference["$ref"].get<std::string>().substr(kDefinitions.size()));
}

// In both tests, `passed` says which definitions are known to pass.

bool HasFiniteValue(const Json& plain, const std::vector<bool>& passed) {
  const auto finite = [&](const Json& part) { return HasFiniteValue(part, passed); };
  if (plain.contains("$ref")) return passed[Target(plain)];
  if (plain.contains("anyOf"))
    return std::any_of(plain["anyOf"].begin(), plain["anyOf"].end(), finite);
  if (plain.contains("required")) {
    const auto finite_property = [&](const Json& name) {
      return finite(plain["properties"][name.get<std::string>()]);
    };
    return std::all_of(plain["required"].begin(), plain["required"].end(), finite_property);
  }
  if (!plain.contains("prefixItems")) return true;
  const Json& prefix = plain["prefixItems"];
  return std::all_of(prefix.begin(), prefix.end(), finite) &&
         (plain["minItems"] <= prefix.size() || finite(plain["items"]));
}

bool BeginsWithText(const Json& plain, const std::vector<bool>& passed) {
  if (plain.contains("$ref")) return passed[Target(plain)];
  const auto begins = [&](const Json& option) { return BeginsWithText(option, passed); };
  return !plain.contains("anyOf") ||
         std::all_of(plain["anyOf"].begin(), plain["anyOf"].end(), begins);
}

// The last definition that does not pass unless it is assumed to, or null.
const Definition* FindCircular(const std::vector<Definition>& definitions,
                               bool (*passes)(const Json&, const std::vector<bool>&)) {
  std::vector<bool> passed(definitions.size());
  const Definition* failed = nullptr;
  for (bool changed = true; std::exchange(changed, false);) {
    failed = nullptr;
    // A definition comes after the first that names it.
    for (size_t i = definitions.size(); i-- > 0;) {
      if (passed[i]) continue;
      passed[i] = passes(definitions[i].plain, passed);
      changed |= passed[i];
      if (!passed[i] && !failed) failed = &definitions[i];
    }
  }
  return failed;
}

using Alternatives = std::set<Json*>;

// What a schema comes to through $ref and anyOf.
Alternatives AlternativesOf(Json& plain, std::vector<Definition>& definitions) {
  Alternatives found, seen;
  for (std::vector<Json*> open = {&plain}; !open.empty();) {
    Json& next = *open.back();
    open.pop_back();
    if (!seen.insert(&next).second) continue;
    if (next.contains("$ref")) {
      open.push_back(&definitions[Target(next)].plain);
    } else if (next.contains("anyOf")) {
      for (Json& option : next["anyOf"]) open.push_back(&option);
    } else {
      found.insert(&next);
    }
  }
  return found;
}

bool IsObject(const Json* plain) { return plain->contains("properties"); }

// Whether each option limits this property to some strings, integers or booleans, and no two
// options share one.
bool IsTag(const std::string& name, const std::vector<Alternatives>& options,
           std::vector<Definition>& definitions) {
  std::map<std::string, const Alternatives*> owners;
  for (const Alternatives& option : options) {
    for (Json* object : option) {
      if (!(*object)["properties"].contains(name)) return false;
      for (const Json* tag : AlternativesOf((*object)["properties"][name], definitions)) {
        if (!tag->contains("enum")) return false;
        for (const Json& value : (*tag)["enum"]) {
          if (value.is_structured() || value.is_number_float()) return false;
          if (owners.emplace(value.dump(), &option).first->second != &option) return false;
        }
      }
    }
  }
  return true;
}

}  // namespace

absl::Status CheckRecursion(const std::vector<Definition>& definitions) {
  if (const Definition* circular = FindCircular(definitions, BeginsWithText)) {
    return circular->source.Error("comes back to itself through $ref, outside any object or array");
  }
  if (const Definition* endless = FindCircular(definitions, HasFiniteValue)) {
    return endless->source.Error("requires itself through $ref, so no value of it can end");
  }
  return absl::OkStatus();
}

bool AllowsOnlyObjects(Json plain, std::vector<Definition>& definitions) {
  return std::ranges::all_of(AlternativesOf(plain, definitions), IsObject);
}

bool RequireTag(Json& list, std::vector<Definition>& definitions) {
  std::vector<Alternatives> options;
  for (Json& option : list) {
    options.push_back(AlternativesOf(option, definitions));
    if (!std::ranges::all_of(options.back(), IsObject)) return false;
  }
  // In the order of names, so that it does not matter which alternative gave them.
  std::set<std::string> names;
  for (const auto& [name, plain] : (**options[0].begin())["properties"].items()) names.insert(name);
  const auto tag = std::ranges::find_if(
      names, [&](const std::string& name) { return IsTag(name, options, definitions); });
  if (tag == names.end()) return false;
  for (const Alternatives& option : options) {
    for (Json* object : option) {
      Json& required = (*object)["required"];
      if (std::find(required.begin(), required.end(), *tag) == required.end()) required += *tag;
    }
  }
  return true;
}

}  // namespace nibble::schema
