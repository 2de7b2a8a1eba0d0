#pragma once

#include <functional>
#include <map>
#include <string>

#include "server/grammar/schema/graph.h"
#include "server/grammar/schema/source.h"

namespace nibble::grammar {

// Reads `type`, `enum` and `const`, and the keywords that constrain values of one type.
class TypeKeywords {
 public:
  // It returns the node of a subschema, which may not have been read yet.
  using Subschema = std::function<NodeId(const Source&)>;

  // In draft 4 and before, a number with an exponent is never an integer.
  TypeKeywords(SchemaGraph& graph, bool is_draft4) : graph_(graph), is_draft4_(is_draft4) {}

  // Whether a schema has any keyword that Read looks at.
  static bool AppearIn(const Json& schema);
  absl::StatusOr<Shapes> Read(const Source& schema, const Subschema& subschema);
  // The shapes that hold exactly these values.
  Shapes Exactly(std::span<const JsonPtr> values, const std::string& place);

 private:
  absl::StatusOr<NumberSet> Numbers(const Source& schema, bool integers);
  absl::StatusOr<StringShape> Strings(const Source& schema);
  absl::StatusOr<ArrayShape> Arrays(const Source& schema, const Subschema& subschema);
  absl::StatusOr<ObjectShape> Objects(const Source& schema, const Subschema& subschema);
  absl::StatusOr<DfaPtr> Pattern(const std::string& pattern, const Source& place);

  SchemaGraph& graph_;
  const bool is_draft4_;
  std::map<std::string, DfaPtr> patterns_;
};

}  // namespace nibble::grammar
