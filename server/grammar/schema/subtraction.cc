// A value is outside a shape if it breaks one of that shape's constraints, so a difference has a
// part for each constraint.
#include "server/grammar/schema/subtraction.h"

#include <algorithm>
#include <utility>

#include "server/grammar/schema/intersection.h"

namespace nibble::grammar {
namespace {

class Subtraction {
 public:
  Subtraction(std::string unenforced, const std::string& place, Normalizer& normalizer,
              Shapes& parts)
      : unenforced_(std::move(unenforced)),
        place_(place),
        normalizer_(normalizer),
        graph_(normalizer.graph()),
        parts_(parts) {}

  // These tell whether two shapes surely have no value in common.
  bool AreApart(ConstantShape, ConstantShape) { return false; }

  bool AreApart(const NumberSet& a, const NumberSet& b) {
    return a.Intersection(b, graph_.budget()).empty();
  }

  bool AreApart(const StringShape& a, const StringShape& b) {
    if (!a.words) return !Intersect({a}, {b}, graph_);
    return std::ranges::none_of(*a.words, [&](const std::string& word) {
      return graph_.budget().Spend(1 + word.size() / 8) && b.Contains(word);
    });
  }

  bool AreApart(const ArrayShape& a, const ArrayShape& b) {
    const std::optional<Shape> both = Intersect({a}, {b}, graph_);
    return !both || normalizer_.IsSurelyEmpty(*both);
  }

  bool AreApart(const ObjectShape& a, const ObjectShape& b) {
    graph_.budget().Spend(a.properties.size() + b.properties.size());
    const auto excludes = [&](const ObjectShape& own, const ObjectShape& other, bool deeply) {
      return std::ranges::any_of(own.properties, [&](const auto& entry) {
        if (!entry.second.required) return false;
        const NodeId value = graph_.ValueOf(other, entry.first);
        return deeply ? AreApart(entry.second.value, value) : value == kNothing;
      });
    };
    return excludes(a, b, false) || excludes(b, a, false) || excludes(a, b, true) ||
           excludes(b, a, true);
  }

  void Remove(ConstantShape, ConstantShape) {}

  void Remove(const NumberSet& numbers, const NumberSet& removed) {
    for (NumberSet& part : numbers.Without(removed, graph_.budget())) Add({std::move(part)});
  }

  void Remove(StringShape strings, const StringShape& removed) {
    if (strings.words) {
      auto words = std::make_shared<std::vector<std::string>>(*strings.words);
      std::erase_if(*words, [&](const std::string& word) {
        return !graph_.budget().Spend(6 + word.size() / 2) || removed.Contains(word);
      });
      return Add({StringShape{std::move(words)}});
    }
    SplitCounts(strings, removed, &StringShape::min_length, &StringShape::max_length);
    const DfaPtr dfa = removed.words ? Dfa::List(*removed.words, graph_.budget()) : removed.dfa;
    if (dfa->is_any_text()) return;
    strings.dfa = Dfa::Combine(Dfa::Operation::kDifference, strings.dfa, dfa, graph_.budget());
    Add({std::move(strings)});
  }

  void Remove(ArrayShape array, const ArrayShape& removed) {
    SplitCounts(array, removed, &ArrayShape::min_items, &ArrayShape::max_items);
    const int size = std::max(array.prefix.size(), removed.prefix.size());
    array.prefix.resize(size, array.rest);
    for (int i = 0; i < size && graph_.budget().Spend(size); ++i) {
      ArrayShape part = array;
      part.min_items = std::max(array.min_items, i + 1);
      part.prefix[i] = Outside(array.prefix[i], removed.ItemAt(i));
      Add({std::move(part)});
    }
    if (const NodeId stray = Outside(array.rest, removed.rest); !normalizer_.IsSurelyEmpty(stray)) {
      ArrayShape part = array;
      part.min_items = std::max(array.min_items, size + 1);
      if (AreApart(array.rest, removed.rest)) {
        Add({std::move(part)});
      } else if (size > 0 || array.min_wanted > 0 || array.unique) {
        AddUnenforced({std::move(part)}, "items");
      } else {
        part.wanted = stray;
        part.min_wanted = 1;
        Add({std::move(part)});
      }
    }
    if (removed.unique && !array.unique && array.max_items > 1) {
      AddUnenforced({array}, "uniqueItems");
    }
    if (removed.min_wanted > 1) return AddUnenforced({array}, "minContains");
    if (removed.min_wanted == 0) return;
    for (NodeId& item : array.prefix) item = Outside(item, removed.wanted);
    array.rest = Outside(array.rest, removed.wanted);
    Add({std::move(array)});
  }

  void Remove(ObjectShape object, const ObjectShape& removed) {
    SplitCounts(object, removed, &ObjectShape::min_properties, &ObjectShape::max_properties);
    for (const auto& [key, property] : removed.properties) {
      if (graph_.ValueOf(object, key) == kNothing || !graph_.budget().ok()) continue;
      ObjectShape::Property& own = graph_.Mention(object, key);
      if (!property.required || own.required) continue;
      const NodeId value = std::exchange(own.value, kNothing);
      Add({object});
      own = {value, true};
    }
    for (auto& [key, own] : object.properties) {
      if (!graph_.budget().Spend(4)) return;
      NodeId stray = Outside(own.value, graph_.ValueOf(removed, key));
      if (removed.names != kAnything && AreApart(Word(key), removed.names)) stray = own.value;
      if (normalizer_.IsSurelyEmpty(stray)) continue;
      const ObjectShape::Property before = std::exchange(own, {stray, true});
      Add({object});
      // Later parts can do without a key whose every value is outside, and so overlap less.
      const bool all_stray = stray == graph_.Resolve(before.value);
      own = all_stray ? ObjectShape::Property{kNothing, before.required} : before;
    }
    if (!object.is_closed() && CouldHaveStrayKey(object, removed)) {
      AddUnenforced({std::move(object)},
                    "additionalProperties, patternProperties or propertyNames");
    }
  }

  void AddUnenforced(Shape part, const char* keyword) {
    Add(std::move(part), place_ + " needs the negation of " + keyword);
  }

 private:
  void Add(Shape part, const std::string& unenforced = "") {
    if (!graph_.budget().Spend(StepsToCopy(part)) || normalizer_.IsSurelyEmpty(part)) return;
    part.unenforced = unenforced.empty() ? unenforced_ : unenforced;
    parts_.push_back(std::move(part));
  }

  bool AreApart(NodeId a, NodeId b) {
    // The tags of a wide oneOf are compared in every pair, so they get no nodes of their own.
    const auto only_words = [&](NodeId id) -> const StringShape* {
      const absl::StatusOr<const Shapes*> shapes = normalizer_.ShapesOf(id);
      if (!shapes.ok() || (*shapes)->size() != 1) return nullptr;
      const auto* strings = std::get_if<StringShape>(&(*shapes)->front().values);
      return strings && strings->words ? strings : nullptr;
    };
    if (const StringShape* x = only_words(a), *y = x ? only_words(b) : nullptr; y) {
      return AreApart(*x, *y);
    }
    return normalizer_.IsSurelyEmpty(graph_.And(a, b));
  }

  NodeId Outside(NodeId id, NodeId removed) { return graph_.And(id, graph_.Not(removed, place_)); }

  NodeId Word(const std::string& text) {
    const StringShape word{std::make_shared<std::vector<std::string>>(1, text)};
    return graph_.Add({.kind = SchemaGraph::Node::kShapes, .shapes = {{word}}});
  }

  // Adds the parts that are too short and too long, and narrows the shape to what is neither.
  template <class Kind>
  void SplitCounts(Kind& shape, const Kind& removed, int Kind::*least, int Kind::*most) {
    if (removed.*least > shape.*least) {
      Kind part = shape;
      part.*most = std::min(shape.*most, removed.*least - 1);
      Add({std::move(part)});
      shape.*least = removed.*least;
    }
    if (removed.*most < shape.*most) {
      Kind part = shape;
      part.*least = std::max(shape.*least, removed.*most + 1);
      Add({std::move(part)});
      shape.*most = removed.*most;
    }
  }

  // Whether a key that neither shape lists could put an object outside `removed`.
  bool CouldHaveStrayKey(const ObjectShape& object, const ObjectShape& removed) {
    if (!normalizer_.IsSurelyEmpty(Outside(object.names, removed.names))) return true;
    return std::ranges::any_of(removed.constraints, [&](const ObjectShape::KeyConstraint& theirs) {
      const auto implies = [&](const ObjectShape::KeyConstraint& own) {
        const bool covers = (own.inverted && own.patterns.empty()) ||
                            (own.inverted == theirs.inverted && own.patterns == theirs.patterns);
        return covers && normalizer_.IsSurelyEmpty(Outside(own.value, theirs.value));
      };
      return graph_.budget().Spend(object.constraints.size()) &&
             graph_.Resolve(theirs.value) != kAnything &&
             std::ranges::none_of(object.constraints, implies);
    });
  }

  const std::string unenforced_;
  const std::string& place_;
  Normalizer& normalizer_;
  SchemaGraph& graph_;
  Shapes& parts_;
};

}  // namespace

void Subtract(Shape shape, const Shape& removed, const std::string& place, Normalizer& normalizer,
              Shapes& parts) {
  Subtraction subtraction(shape.unenforced, place, normalizer, parts);
  std::visit(
      [&]<class Kind>(Kind& own) {
        const Kind& other = std::get<Kind>(removed.values);
        if (subtraction.AreApart(own, other)) return parts.push_back(std::move(shape));
        if (removed.unenforced.empty()) return subtraction.Remove(std::move(own), other);
        subtraction.AddUnenforced(std::move(shape), "a negation");
      },
      shape.values);
}

}  // namespace nibble::grammar
