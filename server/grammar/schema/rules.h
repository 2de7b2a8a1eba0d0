// A compiled schema, as the matcher reads it. Every alternative in it has a value that can be
// finished. It never changes.
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "server/grammar/schema/shape.h"

namespace nibble::grammar {

struct ValueRule;

struct NumberRule {
  NumberSet set;
  // If the set is a list, these are all the spellings of its members, sorted.
  std::vector<std::pair<std::string, Decimal>> spellings = {};
  bool has_no_constraint = false;  // Whether it is the set of all numbers, or of all integers.
};

struct ArrayRule {
  const ValueRule& ItemAt(size_t index) const {
    return index < prefix.size() ? *prefix[index] : *rest;
  }

  std::vector<const ValueRule*> prefix = {};
  const ValueRule* rest = nullptr;  // It is null if `max_items` ends the array with its prefix.
  int min_items = 0, max_items = kUnlimited;
  bool unique = false;
  const ValueRule* wanted = nullptr;  // At least `min_wanted` items follow this rule.
  int min_wanted = 0;
};

// Some keys of an object.
struct KeyRule {
  TextSet quoted;
  TextSet bare;  // These are the keys that a notation other than JSON can write without quotes.
  const ValueRule* value = nullptr;  // It is null for listed keys, which each have their own.
};

struct ObjectRule {
  struct Property {
    const ValueRule* value;  // It is null if the key is forbidden.
    bool required;
  };

  // Returns null unless the key is in `names`.
  const Property* Find(const std::string& key) const {
    const auto found = std::ranges::lower_bound(*names, key);
    return found != names->end() && *found == key ? &properties[found - names->begin()] : nullptr;
  }

  SortedTexts names;
  std::vector<Property> properties = {};  // It has an entry for each of `names`.
  KeyRule listed = {}, required = {};
  std::vector<KeyRule> others = {};  // The keys of `names` do not count as their members.
  int required_count = 0;
  int min_properties = 0, max_properties = kUnlimited;
};

// The alternatives for one value.
struct ValueRule {
  bool constants[3] = {};  // The index is Json::kNull, kFalse or kTrue.
  std::vector<NumberRule> numbers;
  std::vector<TextSet> strings;
  std::vector<ArrayRule> arrays;
  std::vector<ObjectRule> objects;
  // For a parameter in XML, these are the strings that would not be read as another type.
  std::vector<TextSet> xml_strings;
  // This is the number of values, or more where alternatives overlap. It is counted only under
  // `uniqueItems`.
  int64_t count = kMany;
};

struct SchemaRules {
  std::deque<ValueRule> values;  // The first is the root.
  size_t bytes = 0;
};

}  // namespace nibble::grammar
