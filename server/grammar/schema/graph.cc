#include "server/grammar/schema/graph.h"

#include <algorithm>
#include <utility>

#include "server/grammar/limits.h"

namespace nibble::grammar {

SchemaGraph::SchemaGraph(Budget& budget) : budget_(budget) {
  Add({.kind = Node::kShapes, .shapes = EveryShape()});
  Add({.kind = Node::kShapes});
}

NodeId SchemaGraph::Add(Node node) {
  budget_.Spend(24 + node.operands.size() + node.place.size() / 8 + 32 * node.shapes.size());
  nodes_.push_back(std::move(node));
  return nodes_.size() - 1;
}

NodeId SchemaGraph::Resolve(NodeId id) const {
  NodeId end = id;
  for (int hops = 0; hops < kMaxReferenceChain; ++hops) {
    const Node& node = nodes_[end];
    if (node.kind != Node::kAll || node.operands.size() > 1) return end;
    end = node.operands.empty() ? kAnything : node.operands[0];
  }
  return id;  // The normalizer reports the cycle, or the length of the chain.
}

NodeId SchemaGraph::And(NodeId a, NodeId b) {
  a = Resolve(a);
  b = Resolve(b);
  if (a == b || a == kNothing || b == kAnything) return a;
  if (b == kNothing || a == kAnything) return b;
  std::vector<NodeId> operands;
  for (const NodeId id : {a, b}) {
    const Node& node = nodes_[id];
    if (node.is_conjunction) {
      operands.insert(operands.end(), node.operands.begin(), node.operands.end());
    } else {
      operands.push_back(id);
    }
  }
  budget_.Spend(4 + operands.size());
  std::ranges::sort(operands);
  operands.erase(std::unique(operands.begin(), operands.end()), operands.end());
  const auto [entry, is_new] = conjunctions_.try_emplace(operands, nodes_.size());
  if (is_new) Add({.kind = Node::kAll, .operands = std::move(operands), .is_conjunction = true});
  return entry->second;
}

NodeId SchemaGraph::Not(NodeId operand, const std::string& place) {
  operand = Resolve(operand);
  if (operand == kAnything) return kNothing;
  if (operand == kNothing) return kAnything;
  if (nodes_[operand].kind == Node::kNot) return nodes_[operand].operands[0];
  const auto [entry, is_new] = negations_.try_emplace(operand, nodes_.size());
  if (is_new) Add({.kind = Node::kNot, .operands = {operand}, .place = place});
  return entry->second;
}

const std::string& SchemaGraph::PlaceOf(NodeId id) const {
  return nodes_[nodes_[id].is_conjunction ? nodes_[id].operands[0] : id].place;
}

NodeId SchemaGraph::ValueOf(const ObjectShape& object, const std::string& key) {
  const auto found = object.properties.find(key);
  if (found != object.properties.end()) return found->second.value;
  NodeId value = kAnything;
  for (const ObjectShape::KeyConstraint& constraint : object.constraints) {
    if (!budget_.Spend(1 + constraint.patterns.size() * (1 + key.size()))) break;
    if (constraint.AppliesTo(key)) value = And(value, constraint.value);
  }
  return value;
}

ObjectShape::Property& SchemaGraph::Mention(ObjectShape& object, const std::string& key) {
  budget_.Spend(12 + key.size() / 8);
  return object.properties.insert({key, {ValueOf(object, key)}}).first->second;
}

}  // namespace nibble::grammar
