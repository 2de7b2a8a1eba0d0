#include "server/grammar/schema/counting.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "server/grammar/limits.h"

namespace nibble::grammar {
namespace {

// Endings with more items or keys than this are not counted one length at a time.
constexpr int kLongestCounted = 32;

int64_t Times(int64_t a, int64_t b) { return std::min(a * b, kMany); }
int64_t Plus(int64_t a, int64_t b) { return std::min(a + b, kMany); }

// Remembers its answers, since alternatives that share a part would otherwise take exponential
// time.
class Validator {
 public:
  bool Allows(const ValueRule& rule, const Json& value) {
    const auto contains = [&](const auto& alternative) { return Allows(alternative, value); };
    if (value.kind == Json::kNumber) return std::ranges::any_of(rule.numbers, contains);
    if (value.kind == Json::kString) return std::ranges::any_of(rule.strings, contains);
    if (value.kind < Json::kArray) return rule.constants[value.kind];
    const std::pair key(&rule, &value);
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
    const bool allowed = value.kind == Json::kArray ? std::ranges::any_of(rule.arrays, contains)
                                                    : std::ranges::any_of(rule.objects, contains);
    return known_[key] = allowed;
  }

  bool Allows(const NumberRule& rule, const Json& value) { return rule.set.Contains(value.number); }
  bool Allows(const TextSet& texts, const Json& value) { return texts.Contains(value.text); }

  bool Allows(const ArrayRule& rule, const Json& array) {
    const int size = array.items.size();
    if (size < rule.min_items || size > rule.max_items) return false;
    int wanted = 0;
    const auto less = [](const Json* a, const Json* b) { return *a < *b; };
    std::set<const Json*, decltype(less)> seen;
    for (int i = 0; i < size; ++i) {
      const Json& item = *array.items[i];
      if (!Allows(rule.ItemAt(i), item) || (rule.unique && !seen.insert(&item).second))
        return false;
      wanted += rule.wanted && Allows(*rule.wanted, item);
    }
    return wanted >= rule.min_wanted;
  }

  bool Allows(const ObjectRule& rule, const Json& object) {
    const int size = object.members.size();
    if (size < rule.min_properties || size > rule.max_properties) return false;
    int required = 0;
    for (const auto& member : object.members) {
      const auto fits = [&](const KeyRule& keys) {
        return keys.quoted.Contains(member.first) && Allows(*keys.value, *member.second);
      };
      if (const ObjectRule::Property* property = rule.Find(member.first)) {
        if (!property->value || !Allows(*property->value, *member.second)) return false;
        required += property->required;
      } else if (std::ranges::none_of(rule.others, fits)) {
        return false;
      }
    }
    return required == rule.required_count;
  }

 private:
  absl::flat_hash_map<std::pair<const ValueRule*, const Json*>, bool> known_;
};

class Counter {
 public:
  Counter(SchemaRules& rules, Budget& budget) : budget_(budget) {
    for (ValueRule& rule : rules.values) uncounted_[&rule] = &rule;
  }

  // A rule that is met again while it is being counted is recursive, and still has kMany.
  void Count(const ValueRule* id, int depth = 0) {
    const auto entry = uncounted_.extract(id);
    if (!entry || depth > kMaxNesting) return;
    ValueRule& rule = *entry.mapped();
    int64_t count = std::ranges::count(rule.constants, true);
    for (const TextSet& texts : rule.strings) count = Plus(count, texts.Count(budget_));
    for (size_t i = 0; i < rule.numbers.size() && count < kMany; ++i) {
      count = Plus(count, CountNew(rule.numbers, i));
    }
    for (const ArrayRule& array : rule.arrays) {
      CountItems(array, depth + 1);
      count = Plus(count, CountEndings(array, 0));
    }
    for (const ObjectRule& object : rule.objects) {
      for (const auto& property : object.properties) Count(property.value, depth + 1);
      for (const KeyRule& keys : object.others) Count(keys.value, depth + 1);
      count = Plus(count, CountEndings(object, [](const std::string&) { return false; }));
    }
    rule.count = count;
  }

  void CountItems(const ArrayRule& array, int depth = 0) {
    for (const ValueRule* item : array.prefix) Count(item, depth);
    Count(array.rest, depth);
    Count(array.wanted, depth);
  }

 private:
  // Counts the numbers of one alternative that no earlier alternative has.
  int64_t CountNew(const std::vector<NumberRule>& numbers, size_t index) {
    std::vector<NumberSet> parts = {numbers[index].set};
    for (size_t i = 0; i < index && budget_.Spend(1); ++i) {
      std::vector<NumberSet> left;
      for (const NumberSet& part : parts) {
        for (NumberSet& piece : part.Without(numbers[i].set, budget_)) {
          if (!piece.empty()) left.push_back(std::move(piece));
        }
      }
      parts = std::move(left);
    }
    int64_t count = 0;
    for (const NumberSet& part : parts) count = Plus(count, part.Count(budget_));
    return count;
  }

  Budget& budget_;
  absl::flat_hash_map<const ValueRule*, ValueRule*> uncounted_;
};

}  // namespace

bool Allows(const ValueRule& rule, const Json& value) { return Validator().Allows(rule, value); }
bool Allows(const ArrayRule& rule, const Json& array) { return Validator().Allows(rule, array); }
bool Allows(const ObjectRule& rule, const Json& object) { return Validator().Allows(rule, object); }

int64_t CountEndings(const ArrayRule& rule, int size) {
  int64_t endings = 0;
  for (int64_t length = size, ways = 1; ways > 0; ++length) {
    if (length >= rule.min_items) endings = Plus(endings, ways);
    if (length >= rule.max_items) break;
    if (length - size > kLongestCounted + std::ssize(rule.prefix)) return kMany;
    const int64_t choices = rule.ItemAt(length).count;
    const bool depletes = rule.unique && rule.prefix.empty() && choices < kMany;
    ways = Times(ways, depletes ? choices - length : choices);
  }
  return endings;
}

int64_t CountEndings(const ObjectRule& rule, absl::FunctionRef<bool(const std::string&)> has_key) {
  if (!rule.others.empty()) return kMany;
  int size = 0;
  int64_t required_ways = 1;
  std::vector<int64_t> ways = {1};  // Entry n counts the ways to add n optional keys.
  for (size_t i = 0; i < rule.properties.size(); ++i) {
    const auto& [value, required] = rule.properties[i];
    if (!value) continue;
    if (const bool has = has_key((*rule.names)[i]); has || required) {
      ++size;
      if (!has) required_ways = Times(required_ways, value->count);
      continue;
    }
    if (ways.size() > kLongestCounted) return kMany;
    ways.push_back(0);
    for (size_t n = ways.size() - 1; n > 0; --n) {
      ways[n] = Plus(ways[n], Times(ways[n - 1], value->count));
    }
  }
  int64_t endings = 0;
  for (int n = std::max(rule.min_properties - size, 0);
       n < std::ssize(ways) && size + n <= rule.max_properties; ++n) {
    endings = Plus(endings, ways[n]);
  }
  return Times(endings, required_ways);
}

void CountUniqueItems(SchemaRules& rules, Budget& budget) {
  Counter counter(rules, budget);
  for (const ValueRule& rule : rules.values) {
    for (const ArrayRule& array : rule.arrays) {
      if (array.unique) counter.CountItems(array);
    }
  }
}

}  // namespace nibble::grammar
