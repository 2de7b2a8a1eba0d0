#pragma once

#include <string>

#include "server/grammar/schema/normalizer.h"

namespace nibble::grammar {

// Appends shapes for the values of `shape` that are not in `removed`. The two have one type and no
// negations. `place` is that of the not, oneOf or if that asks for this.
void Subtract(Shape shape, const Shape& removed, const std::string& place, Normalizer& normalizer,
              Shapes& parts);

}  // namespace nibble::grammar
