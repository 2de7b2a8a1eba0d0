#include <algorithm>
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

const Json& Resolve(const Json& plain, const std::vector<Definition>& definitions) {
  return plain.contains("$ref") ? Resolve(definitions[Target(plain)].plain, definitions) : plain;
}

// Whether each option requires this property to be one of some strings, integers or booleans, and
// no two options share one.
bool IsTag(const Json& name, const Json& options, const std::vector<Definition>& definitions) {
  std::set<std::string> seen;
  for (const Json& option : options) {
    const Json& object = Resolve(option, definitions);
    if (!object.contains("required")) return false;
    const Json& required = object["required"];
    if (std::find(required.begin(), required.end(), name) == required.end()) return false;
    const Json& tag = Resolve(object["properties"][name.get<std::string>()], definitions);
    if (!tag.contains("enum")) return false;
    for (const Json& value : tag["enum"]) {
      if (value.is_structured() || value.is_number_float()) return false;
      if (!seen.insert(value.dump()).second) return false;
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

bool AreTagged(const Json& options, const std::vector<Definition>& definitions) {
  const Json names = Resolve(options[0], definitions).value("required", Json::array());
  return std::any_of(names.begin(), names.end(),
                     [&](const Json& name) { return IsTag(name, options, definitions); });
}

}  // namespace nibble::schema
