#include "server/grammar/schema/intersection.h"

#include <algorithm>
#include <type_traits>
#include <utility>

namespace nibble::grammar {
namespace {

ConstantShape Both(ConstantShape a, ConstantShape, SchemaGraph&) { return a; }

NumberSet Both(const NumberSet& a, const NumberSet& b, SchemaGraph& graph) {
  return a.Intersection(b, graph.budget());
}

StringShape Both(const StringShape& a, const StringShape& b, SchemaGraph& graph) {
  if (!a.words && !b.words) {
    return {.dfa = Dfa::Combine(Dfa::Operation::kIntersection, a.dfa, b.dfa, graph.budget()),
            .min_length = std::max(a.min_length, b.min_length),
            .max_length = std::min(a.max_length, b.max_length)};
  }
  const bool a_is_fewer = a.words && (!b.words || a.words->size() < b.words->size());
  std::vector<std::string> words;
  for (const std::string& word : a_is_fewer ? *a.words : *b.words) {
    if (!graph.budget().Spend(6 + word.size() / 2)) break;
    if ((a_is_fewer ? b : a).Contains(word)) words.push_back(word);
  }
  return {std::make_shared<std::vector<std::string>>(std::move(words))};
}

ArrayShape Both(const ArrayShape& a, const ArrayShape& b, SchemaGraph& graph) {
  ArrayShape both{.rest = graph.And(a.rest, b.rest),
                  .min_items = std::max(a.min_items, b.min_items),
                  .max_items = std::min(a.max_items, b.max_items),
                  .unique = a.unique || b.unique,
                  .wanted = a.min_wanted > b.min_wanted ? a.wanted : b.wanted,
                  .min_wanted = std::max(a.min_wanted, b.min_wanted)};
  for (size_t i = 0; i < std::max(a.prefix.size(), b.prefix.size()); ++i) {
    both.prefix.push_back(graph.And(a.ItemAt(i), b.ItemAt(i)));
  }
  return both;
}

ObjectShape Both(const ObjectShape& a, const ObjectShape& b, SchemaGraph& graph) {
  ObjectShape both{.constraints = a.constraints,
                   .names = graph.And(a.names, b.names),
                   .min_properties = std::max(a.min_properties, b.min_properties),
                   .max_properties = std::min(a.max_properties, b.max_properties),
                   .lists_properties = a.lists_properties || b.lists_properties,
                   .speaks_of_others = a.speaks_of_others || b.speaks_of_others};
  both.constraints.insert(both.constraints.end(), b.constraints.begin(), b.constraints.end());
  for (const auto& [own, other] : {std::pair(&a, &b), std::pair(&b, &a)}) {
    for (const auto& [key, property] : own->properties) {
      const auto [entry, is_new] = both.properties.try_emplace(key);
      if (is_new) entry->second.value = graph.And(property.value, graph.ValueOf(*other, key));
      entry->second.required |= property.required;
    }
  }
  return both;
}

}  // namespace

bool HaveOneType(const Shape& a, const Shape& b) {
  const auto* constant = std::get_if<ConstantShape>(&a.values);
  return a.values.index() == b.values.index() &&
         (!constant || constant->kind == std::get<ConstantShape>(b.values).kind);
}

int64_t StepsToCopy(const Shape& shape) {
  int64_t steps = 32 + shape.negations.size() + shape.unenforced.size() / 8;
  if (const auto* numbers = std::get_if<NumberSet>(&shape.values)) {
    steps += 5 * (numbers->non_steps.size() + (numbers->values ? numbers->values->size() : 0));
  } else if (const auto* array = std::get_if<ArrayShape>(&shape.values)) {
    steps += array->prefix.size();
  } else if (const auto* object = std::get_if<ObjectShape>(&shape.values)) {
    for (const auto& [key, property] : object->properties) steps += 10 + key.size() / 8;
    for (const auto& constraint : object->constraints) steps += 6 + 2 * constraint.patterns.size();
  }
  return steps;
}

bool IsPlainlyEmpty(const Shape& shape) {
  if (const auto* numbers = std::get_if<NumberSet>(&shape.values)) return numbers->empty();
  if (const auto* strings = std::get_if<StringShape>(&shape.values)) {
    if (strings->words) return strings->words->empty();
    return TextSet{strings->dfa, strings->min_length, strings->max_length}.empty();
  }
  if (const auto* array = std::get_if<ArrayShape>(&shape.values)) {
    return std::max(array->min_items, array->min_wanted) > array->max_items;
  }
  const auto* object = std::get_if<ObjectShape>(&shape.values);
  if (!object) return false;
  int required = 0;
  for (const auto& [key, property] : object->properties) {
    if (property.required && property.value == kNothing) return true;
    required += property.required;
  }
  return std::max(required, object->min_properties) > object->max_properties;
}

std::optional<Shape> Intersect(const Shape& a, const Shape& b, SchemaGraph& graph) {
  if (!HaveOneType(a, b) || !graph.budget().Spend(StepsToCopy(a) + StepsToCopy(b))) {
    return std::nullopt;
  }
  Shape both =
      std::visit([&]<class Kind>(
                     const Kind& own) { return Shape{Both(own, std::get<Kind>(b.values), graph)}; },
                 a.values);
  if (IsPlainlyEmpty(both)) return std::nullopt;
  both.negations = a.negations;
  both.negations.insert(both.negations.end(), b.negations.begin(), b.negations.end());
  both.unenforced = a.unenforced.empty() ? b.unenforced : a.unenforced;
  const auto *x = std::get_if<ArrayShape>(&a.values), *y = std::get_if<ArrayShape>(&b.values);
  if (x && x->min_wanted > 0 && y->min_wanted > 0 && x->wanted != y->wanted) {
    both.unenforced = graph.PlaceOf(y->wanted) + " is a second contains for one array";
  }
  return both;
}

}  // namespace nibble::grammar
