#include "server/grammar/schema/normalizer.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "server/grammar/limits.h"
#include "server/grammar/schema/intersection.h"
#include "server/grammar/schema/subtraction.h"

namespace nibble::grammar {
namespace {

using Node = SchemaGraph::Node;

constexpr int kMaxProofDepth = 6;
// A product with more shapes than this is pruned before it is multiplied again.
constexpr size_t kPrunedWidth = 16;

// An object that lists properties and says nothing of others gets no others.
void Close(ObjectShape& object) {
  if (!object.lists_properties || object.speaks_of_others) return;
  ObjectShape::KeyConstraint others{.inverted = true, .value = kNothing};
  for (const ObjectShape::KeyConstraint& constraint : object.constraints) {
    if (!constraint.inverted) others.patterns.push_back(constraint.patterns[0]);
  }
  object.constraints.push_back(std::move(others));
}

}  // namespace

absl::StatusOr<const Shapes*> Normalizer::ShapesOf(NodeId id) {
  return Memoized(graph_.Resolve(id), finished_, &Normalizer::Finish);
}

absl::StatusOr<const Shapes*> Normalizer::Operand(NodeId id) {
  id = graph_.Resolve(id);
  if (graph_[id].kind == Node::kShapes) return &graph_[id].shapes;
  return Memoized(id, expanded_, &Normalizer::Expand);
}

absl::StatusOr<const Shapes*> Normalizer::Memoized(NodeId id, Memo& memo, Method method) {
  if (!graph_.budget().Spend(2)) return graph_.budget().status();
  if (const auto found = memo.find(id); found != memo.end()) {
    if (found->second) return &*found->second;
    return Invalid(graph_.PlaceOf(id), " comes back to itself before it describes a value");
  }
  if (depth_ == kMaxReferenceChain) {
    return Invalid(graph_.PlaceOf(id), " is in a chain of more than ", kMaxReferenceChain,
                   " references and combinations, or comes back to itself");
  }
  std::optional<Shapes>& entry = memo[id];
  ++depth_;
  absl::StatusOr<Shapes> shapes = (this->*method)(id);
  --depth_;
  if (shapes.ok()) return &entry.emplace(*std::move(shapes));
  memo.erase(id);  // The failure may be that of a proof, and a later attempt may succeed.
  return shapes.status();
}

absl::Status Normalizer::CheckWidth(const Shapes& shapes, NodeId id) {
  if (shapes.size() <= kMaxAlternatives) return graph_.budget().status();
  return Invalid(graph_.PlaceOf(id), " has more than ", kMaxAlternatives, " alternatives");
}

absl::StatusOr<Shapes> Normalizer::Expand(NodeId id) {
  const Node& node = graph_[id];
  if (node.kind == Node::kAll) return Multiply(id);
  Shapes shapes;
  if (node.kind == Node::kNot) {
    shapes = EveryShape();
    for (Shape& shape : shapes) shape.negations = {id};
    return shapes;
  }
  const size_t options = node.operands.size() / (node.kind == Node::kOne ? 2 : 1);
  for (size_t i = 0; i < options; ++i) {
    ASSIGN_OR_RETURN(const Shapes* const option, Operand(node.operands[i]));
    for (Shape shape : *option) {
      for (size_t j = options; j < node.operands.size(); ++j) {
        if (j != options + i) shape.negations.push_back(node.operands[j]);
      }
      if (!graph_.budget().Spend(StepsToCopy(shape))) break;
      shapes.push_back(std::move(shape));
    }
    RETURN_IF_ERROR(CheckWidth(shapes, id));
  }
  return shapes;
}

absl::StatusOr<Shapes> Normalizer::Multiply(NodeId id) {
  Shapes product;
  const Shapes* left = nullptr;
  for (const NodeId operand : graph_[id].operands) {
    ASSIGN_OR_RETURN(const Shapes* const right, Operand(operand));
    if (!left) {
      left = right;
      continue;
    }
    if (product.size() > kPrunedWidth) Prune(product);
    Shapes next;
    for (const Shape& a : *left) {
      graph_.budget().Spend(right->size() / 4);
      for (const Shape& b : *right) {
        if (auto both = Intersect(a, b, graph_)) next.push_back(*std::move(both));
      }
      RETURN_IF_ERROR(CheckWidth(next, id));
    }
    product = std::move(next);
    left = &product;
  }
  return *left;
}

// A list of conditions would double the shapes with each, though few of the combinations have
// values. Negations are therefore applied early here, wherever that can be done exactly.
void Normalizer::Prune(Shapes& shapes) {
  Shapes kept;
  for (Shape& shape : shapes) {
    if (IsSurelyEmpty(shape)) continue;
    absl::StatusOr<Shapes> parts = ApplyNegations(shape);
    if (parts.ok() && parts->size() <= 2 &&
        std::ranges::all_of(*parts, &std::string::empty, &Shape::unenforced)) {
      std::ranges::move(*parts, std::back_inserter(kept));
    } else {
      kept.push_back(std::move(shape));
    }
  }
  shapes = std::move(kept);
}

absl::StatusOr<Shapes> Normalizer::Finish(NodeId id) {
  ASSIGN_OR_RETURN(const Shapes* const expanded, Operand(id));
  Shapes shapes;
  for (Shape shape : *expanded) {
    if (auto* object = std::get_if<ObjectShape>(&shape.values)) Close(*object);
    if (IsPlainlyEmpty(shape)) continue;
    ASSIGN_OR_RETURN(Shapes parts, ApplyNegations(std::move(shape)));
    std::ranges::move(parts, std::back_inserter(shapes));
    RETURN_IF_ERROR(CheckWidth(shapes, id));
  }
  return shapes;
}

absl::StatusOr<Shapes> Normalizer::ApplyNegations(Shape shape) {
  graph_.budget().Spend(StepsToCopy(shape));
  const std::vector<NodeId> negations = std::exchange(shape.negations, {});
  Shapes parts;
  parts.push_back(std::move(shape));
  for (const NodeId negation : negations) {
    if (parts.empty()) break;
    ASSIGN_OR_RETURN(const Shapes* const removed, ShapesOf(graph_[negation].operands[0]));
    for (const Shape& other : *removed) {
      graph_.budget().Spend(parts.size());
      if (parts.empty() || !HaveOneType(parts[0], other)) continue;
      Shapes left;
      for (Shape& part : parts) {
        Subtract(std::move(part), other, graph_[negation].place, *this, left);
        RETURN_IF_ERROR(CheckWidth(left, negation));
      }
      parts = std::move(left);
    }
  }
  return parts;
}

bool Normalizer::IsSurelyEmpty(NodeId id) {
  id = graph_.Resolve(id);
  if (id == kAnything || id == kNothing) return id == kNothing;
  if (const auto found = surely_empty_.find(id); found != surely_empty_.end()) return found->second;
  if (proof_depth_ == kMaxProofDepth) return false;
  surely_empty_[id] = false;
  ++proof_depth_;
  const absl::StatusOr<const Shapes*> shapes = ShapesOf(id);
  const bool empty = shapes.ok() && std::ranges::all_of(**shapes, [&](const Shape& shape) {
                       return IsSurelyEmpty(shape);
                     });
  --proof_depth_;
  return surely_empty_[id] = empty;
}

bool Normalizer::IsSurelyEmpty(const Shape& shape) {
  if (IsPlainlyEmpty(shape)) return true;
  if (const auto* array = std::get_if<ArrayShape>(&shape.values)) {
    for (int i = 0; i < array->min_items && i <= std::ssize(array->prefix); ++i) {
      if (IsSurelyEmpty(array->ItemAt(i))) return true;
    }
  }
  const auto* object = std::get_if<ObjectShape>(&shape.values);
  return object && std::ranges::any_of(object->properties, [&](const auto& entry) {
           return entry.second.required && IsSurelyEmpty(entry.second.value);
         });
}

}  // namespace nibble::grammar
