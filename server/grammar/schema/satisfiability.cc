#include "server/grammar/schema/satisfiability.h"

#include <algorithm>
#include <set>
#include <utility>

#include "server/grammar/schema/intersection.h"

namespace nibble::grammar {
namespace {

// Splits each region into the keys that a constraint applies to and those that it does not.
std::vector<ObjectKeys::Region> Split(const std::vector<ObjectKeys::Region>& regions,
                                      const ObjectShape::KeyConstraint& constraint,
                                      SchemaGraph& graph) {
  using enum Dfa::Operation;
  Budget& budget = graph.budget();
  DfaPtr matching;
  for (const DfaPtr& pattern : constraint.patterns) {
    matching = matching ? Dfa::Combine(kUnion, matching, pattern, budget) : pattern;
  }
  std::vector<ObjectKeys::Region> parts;
  for (const auto& [keys, value] : regions) {
    for (const bool matches : {true, false}) {
      const bool applies = matches != constraint.inverted;
      ObjectKeys::Region part{keys, applies ? graph.And(value, constraint.value) : value};
      if (part.value == kNothing || (matches && !matching) || !budget.Spend(16)) continue;
      if (matching) {
        DfaPtr dfa =
            Dfa::Combine(matches ? kIntersection : kDifference, keys.dfa, matching, budget);
        part.keys = TextSet::Of(std::move(dfa), keys.min_length, keys.max_length, budget);
      }
      if (!part.keys.empty()) parts.push_back(std::move(part));
    }
  }
  return parts;
}

}  // namespace

absl::Status Satisfiability::Solve(NodeId root) {
  Reach(root);
  for (size_t i = 0; i < reached_.size(); ++i) {
    ASSIGN_OR_RETURN(const Shapes* const shapes, normalizer_.ShapesOf(reached_[i]));
    for (const Shape& shape : *shapes) RETURN_IF_ERROR(ReachPartsOf(shape));
  }
  // This finds the least fixed point. Parts were mostly reached after their wholes, so going
  // backwards takes few rounds.
  for (bool changed = true; std::exchange(changed, false);) {
    for (size_t i = reached_.size(); i-- > 0;) {
      if (with_value_[reached_[i]]) continue;
      ASSIGN_OR_RETURN(const Shapes* const shapes, normalizer_.ShapesOf(reached_[i]));
      if (std::ranges::none_of(*shapes, [&](const Shape& s) { return HasValue(s); })) continue;
      with_value_[reached_[i]] = changed = true;
    }
  }
  RETURN_IF_ERROR(graph_.budget().status());
  return HasValue(root) ? absl::OkStatus() : Explain(root);
}

void Satisfiability::Reach(NodeId id) {
  id = graph_.Resolve(id);
  if (with_value_.emplace(id, false).second) reached_.push_back(id);
}

absl::Status Satisfiability::ReachPartsOf(const Shape& shape) {
  if (const auto* array = std::get_if<ArrayShape>(&shape.values)) {
    for (const NodeId item : array->prefix) Reach(item);
    Reach(array->rest);
    if (array->min_wanted > 0) Reach(graph_.And(array->rest, array->wanted));
  } else if (const auto* object = std::get_if<ObjectShape>(&shape.values)) {
    ASSIGN_OR_RETURN(keys_[object], FindKeys(*object));
    for (const auto& [key, property] : keys_[object].listed) Reach(property.value);
    for (const ObjectKeys::Region& region : keys_[object].others) Reach(region.value);
  }
  return graph_.budget().status();
}

absl::StatusOr<ObjectKeys> Satisfiability::FindKeys(const ObjectShape& object) {
  ASSIGN_OR_RETURN(const Shapes* const name_shapes, normalizer_.ShapesOf(object.names));
  ObjectKeys keys{object.properties};
  std::vector<const StringShape*> names;
  for (const Shape& shape : *name_shapes) {
    const auto* strings = std::get_if<StringShape>(&shape.values);
    if (!strings) continue;
    names.push_back(strings);
    if (strings->words) {
      for (const std::string& word : *strings->words) {
        if (graph_.budget().Spend(12)) keys.listed.insert({word, {graph_.ValueOf(object, word)}});
      }
    } else if (!object.is_closed()) {
      const TextSet set =
          TextSet::Of(strings->dfa, strings->min_length, strings->max_length, graph_.budget());
      if (!set.empty()) keys.others.push_back({set, kAnything});
    }
  }
  for (auto& entry : keys.listed) {
    if (!graph_.budget().Spend(10 + names.size() * (1 + entry.first.size() / 4))) break;
    if (std::ranges::none_of(names, [&](auto* set) { return set->Contains(entry.first); })) {
      entry.second.value = kNothing;
    }
  }
  for (const ObjectShape::KeyConstraint& constraint : object.constraints) {
    keys.others = Split(keys.others, constraint, graph_);
  }
  return keys;
}

int Satisfiability::MostItems(const ArrayShape& array) const {
  for (int i = 0; i < array.max_items && i <= std::ssize(array.prefix); ++i) {
    if (!HasValue(array.ItemAt(i))) return i;
  }
  return array.max_items;
}

bool Satisfiability::HasValue(const Shape& shape) const {
  Budget& budget = graph_.budget();
  if (!budget.Spend(StepsToCopy(shape) / 8)) return false;
  if (const auto* strings = std::get_if<StringShape>(&shape.values); strings && !strings->words) {
    return !TextSet::Of(strings->dfa, strings->min_length, strings->max_length, budget).empty();
  }
  if (const auto* array = std::get_if<ArrayShape>(&shape.values)) {
    return MostItems(*array) >= std::max(array->min_items, array->min_wanted) &&
           (array->min_wanted == 0 || !array->prefix.empty() ||
            HasValue(graph_.And(array->rest, array->wanted)));
  }
  const auto* object = std::get_if<ObjectShape>(&shape.values);
  if (!object) return true;
  const ObjectKeys& keys = KeysOf(*object);
  int64_t possible = 0;
  for (const auto& [key, property] : keys.listed) {
    if (property.required && !HasValue(property.value)) return false;
    possible += HasValue(property.value);
  }
  for (const auto& [set, value] : keys.others) {
    if (possible >= object->min_properties || !HasValue(value)) continue;
    possible += set.Count(budget);
    for (const auto& [key, property] : keys.listed) possible -= set.Contains(key);
  }
  return possible >= object->min_properties;
}

// Follows required parts down to the first one that fails by itself.
absl::Status Satisfiability::Explain(NodeId root) {
  std::set<NodeId> visited;
  for (NodeId id = root;;) {
    const std::string& place = graph_.PlaceOf(id);
    if (!visited.insert(graph_.Resolve(id)).second) {
      return Invalid(place, " requires itself, so it has no finite value");
    }
    ASSIGN_OR_RETURN(const Shapes* const shapes, normalizer_.ShapesOf(id));
    NodeId cause = kAnything;
    for (const Shape& shape : *shapes) {
      if (const auto* array = std::get_if<ArrayShape>(&shape.values)) {
        const int most = MostItems(*array);
        if (most < array->min_items) cause = array->ItemAt(most);
      } else if (const auto* object = std::get_if<ObjectShape>(&shape.values)) {
        for (const auto& [key, property] : KeysOf(*object).listed) {
          if (property.required && !HasValue(property.value)) cause = property.value;
        }
      }
    }
    if (cause == kAnything || cause == kNothing) {
      return Invalid(place, " allows no value: its constraints contradict each other");
    }
    id = cause;
  }
}

}  // namespace nibble::grammar
