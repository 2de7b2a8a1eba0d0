#pragma once

#include <cstdint>
#include <optional>

#include "server/grammar/schema/graph.h"

namespace nibble::grammar {

bool HaveOneType(const Shape& a, const Shape& b);

// What a copy of a shape costs, in a budget's steps.
int64_t StepsToCopy(const Shape& shape);

// Whether a shape is empty for a reason that shows without a look into other nodes.
bool IsPlainlyEmpty(const Shape& shape);

// The values that are in both shapes, unless there are plainly none.
std::optional<Shape> Intersect(const Shape& a, const Shape& b, SchemaGraph& graph);

}  // namespace nibble::grammar
