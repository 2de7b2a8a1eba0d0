#pragma once

#include <deque>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/grammar/budget.h"
#include "server/grammar/schema/shape.h"

namespace nibble::grammar {

// A schema as Boolean expressions over shapes. References to nodes stay valid as it grows.
class SchemaGraph {
 public:
  struct Node {
    enum Kind {
      kUnread,  // The reader has yet to fill it in.
      kShapes,
      kAll,
      kAny,
      kOne,  // Its operands are the options, and then the negation of each.
      kNot,
    };

    Kind kind = kUnread;
    std::vector<NodeId> operands = {};
    Shapes shapes = {};
    std::string place = {};       // This is a path such as #/properties/age, fit for a message.
    bool is_conjunction = false;  // Whether And made it.
  };

  explicit SchemaGraph(Budget& budget);

  Budget& budget() { return budget_; }
  Node& operator[](NodeId id) { return nodes_[id]; }
  NodeId Add(Node node);

  // Skips the nodes that only stand for another, such as a lone $ref.
  NodeId Resolve(NodeId id) const;
  // Equal operands give the same node, in any order and grouping. A recursive schema therefore has
  // finitely many conjunctions.
  NodeId And(NodeId a, NodeId b);
  // `place` is that of the keyword that asks for the negation.
  NodeId Not(NodeId operand, const std::string& place);
  const std::string& PlaceOf(NodeId id) const;

  // What an object's shape allows as the value of any key.
  NodeId ValueOf(const ObjectShape& object, const std::string& key);
  // The entry of a key in `properties`, which is added without changing the shape's values.
  ObjectShape::Property& Mention(ObjectShape& object, const std::string& key);

 private:
  Budget& budget_;
  std::deque<Node> nodes_;
  absl::flat_hash_map<std::vector<NodeId>, NodeId> conjunctions_;
  absl::flat_hash_map<NodeId, NodeId> negations_;
};

}  // namespace nibble::grammar
