// A shape is a set of JSON values of one type. Any schema is a union of shapes.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "server/grammar/schema/json.h"
#include "server/grammar/schema/number_set.h"
#include "server/grammar/text/text_set.h"

namespace nibble::grammar {

// The number of a node in a SchemaGraph. Shapes refer to nodes so that schemas can recurse.
using NodeId = int32_t;
inline constexpr NodeId kAnything = 0, kNothing = 1;

using SortedTexts = std::shared_ptr<const std::vector<std::string>>;

// This is null, false or true.
struct ConstantShape {
  Json::Kind kind;
};

struct StringShape {
  bool Contains(const std::string& text) const {
    if (words) return std::ranges::binary_search(*words, text);
    return TextSet{dfa, min_length, max_length}.Contains(text);
  }

  SortedTexts words = {};  // If this is set, it alone gives the members.
  DfaPtr dfa = Dfa::AnyText();
  int min_length = 0, max_length = kUnlimited;
};

struct ArrayShape {
  NodeId ItemAt(size_t index) const { return index < prefix.size() ? prefix[index] : rest; }

  std::vector<NodeId> prefix = {};
  NodeId rest = kAnything;
  int min_items = 0, max_items = kUnlimited;
  bool unique = false;
  // At least `min_wanted` items are valid under `wanted`, as `contains` demands.
  NodeId wanted = kAnything;
  int min_wanted = 0;
};

struct ObjectShape {
  struct Property {
    NodeId value = kAnything;
    bool required = false;
  };
  // This constrains the keys outside `properties` that match one of some patterns. If `inverted`,
  // it constrains those that match none, as `additionalProperties` does.
  struct KeyConstraint {
    bool AppliesTo(std::string_view key) const {
      return inverted != std::ranges::any_of(patterns, [&](auto& p) { return p->Matches(key); });
    }

    std::vector<DfaPtr> patterns;
    bool inverted;
    NodeId value;
  };

  // Whether every key outside `properties` is forbidden.
  bool is_closed() const {
    return std::ranges::any_of(constraints, [](const KeyConstraint& constraint) {
      return constraint.inverted && constraint.patterns.empty() && constraint.value == kNothing;
    });
  }

  std::map<std::string, Property> properties = {};
  std::vector<KeyConstraint> constraints = {};
  NodeId names = kAnything;
  int min_properties = 0, max_properties = kUnlimited;
  // An object whose schemas list properties and say nothing of others gets no others.
  bool lists_properties = false, speaks_of_others = false;
};

struct Shape {
  std::variant<ConstantShape, NumberSet, StringShape, ArrayShape, ObjectShape> values;
  // These are kNot nodes, whose operands have yet to be subtracted.
  std::vector<NodeId> negations = {};
  // If this is not empty, the shape has more values than it should, because of the constraint that
  // this names. The schema is refused if an answer could reach such a shape.
  std::string unenforced = {};
};

using Shapes = std::vector<Shape>;

// One shape without constraints for each type, and for each of true and false.
inline Shapes EveryShape() {
  return {{ConstantShape{Json::kNull}},
          {ConstantShape{Json::kFalse}},
          {ConstantShape{Json::kTrue}},
          {NumberSet{}},
          {StringShape{}},
          {ArrayShape{}},
          {ObjectShape{}}};
}

}  // namespace nibble::grammar
