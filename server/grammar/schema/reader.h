#pragma once

#include "server/grammar/schema/graph.h"
#include "server/grammar/schema/source.h"

namespace nibble::grammar {

// Adds a JSON Schema of any draft to a graph, and returns its node. Keywords that JSON Schema does
// not define are ignored. INVALID_ARGUMENT names what is malformed or not supported, and its place.
absl::StatusOr<NodeId> ReadSchema(const Source& root, SchemaGraph& graph);

}  // namespace nibble::grammar
