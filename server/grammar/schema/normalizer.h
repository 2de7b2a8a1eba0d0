#pragma once

#include <optional>
#include <unordered_map>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "server/grammar/schema/graph.h"

namespace nibble::grammar {

// Puts the nodes of a graph in disjunctive normal form, as each is asked for.
//
// Negations wait until all other constraints on a value are merged. By then most objects are
// closed, and most options of a oneOf are known not to overlap, so little is left to subtract.
class Normalizer {
 public:
  explicit Normalizer(SchemaGraph& graph) : graph_(graph) {}

  SchemaGraph& graph() { return graph_; }

  // The shapes of a node, without negations. They live as long as the normalizer.
  absl::StatusOr<const Shapes*> ShapesOf(NodeId id);

  // These look a few levels deep for a proof that there is no value. False means that none was
  // found.
  bool IsSurelyEmpty(NodeId id);
  bool IsSurelyEmpty(const Shape& shape);

 private:
  // A node's entry has no value while it is being worked out.
  using Memo = std::unordered_map<NodeId, std::optional<Shapes>>;
  using Method = absl::StatusOr<Shapes> (Normalizer::*)(NodeId);

  absl::StatusOr<const Shapes*> Memoized(NodeId id, Memo& memo, Method method);
  // The shapes of a node as an operand, which still have their negations.
  absl::StatusOr<const Shapes*> Operand(NodeId id);
  absl::StatusOr<Shapes> Expand(NodeId id);
  absl::StatusOr<Shapes> Multiply(NodeId id);
  absl::StatusOr<Shapes> Finish(NodeId id);
  absl::StatusOr<Shapes> ApplyNegations(Shape shape);
  void Prune(Shapes& shapes);
  absl::Status CheckWidth(const Shapes& shapes, NodeId id);

  SchemaGraph& graph_;
  Memo expanded_, finished_;
  absl::flat_hash_map<NodeId, bool> surely_empty_;
  int depth_ = 0, proof_depth_ = 0;
};

}  // namespace nibble::grammar
