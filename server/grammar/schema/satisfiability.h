#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "server/grammar/schema/normalizer.h"

namespace nibble::grammar {

// The keys that an object's shape allows, in sets that each have one node for their values.
struct ObjectKeys {
  struct Region {
    TextSet keys;  // The keys of `listed` do not count as members.
    NodeId value;
  };

  std::map<std::string, ObjectShape::Property> listed;
  std::vector<Region> others;
};

// Works out which nodes and shapes under a root have a finite value. The matcher is given only
// those, so that it never leads the model into a value that cannot be finished.
class Satisfiability {
 public:
  explicit Satisfiability(Normalizer& normalizer)
      : normalizer_(normalizer), graph_(normalizer.graph()) {}

  // INVALID_ARGUMENT names the place that leaves the root without a value.
  absl::Status Solve(NodeId root);

  // These take the nodes and shapes that the root reaches.
  bool HasValue(NodeId id) const { return with_value_.at(graph_.Resolve(id)); }
  bool HasValue(const Shape& shape) const;
  const ObjectKeys& KeysOf(const ObjectShape& object) const { return keys_.at(&object); }
  // The most items that an array can have, given that some positions may allow no value.
  int MostItems(const ArrayShape& array) const;

 private:
  void Reach(NodeId id);
  absl::Status ReachPartsOf(const Shape& shape);
  absl::StatusOr<ObjectKeys> FindKeys(const ObjectShape& object);
  absl::Status Explain(NodeId root);

  Normalizer& normalizer_;
  SchemaGraph& graph_;
  std::vector<NodeId> reached_;
  absl::flat_hash_map<NodeId, bool> with_value_;
  std::map<const ObjectShape*, ObjectKeys> keys_;
};

}  // namespace nibble::grammar
