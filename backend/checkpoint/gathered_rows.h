// Makes a matrix out of some rows of another, in the same format and without changing a weight.
#pragma once

#include <cstddef>
#include <list>
#include <span>
#include <vector>

#include "base/status.h"
#include "kernels/spec/weights.h"

namespace nibble {

// Returns the matrix whose row i is row `rows[i]` of `source`, which must be valid, stored and not
// permuted. The result views copies that the call appends to `memory`. With `headers_only` its
// codes are not copied, and only their size is right.
absl::StatusOr<MatrixSource> GatherRows(MatrixSource source, std::span<const int> rows,
                                        bool headers_only,
                                        std::list<std::vector<std::byte>>& memory);

}  // namespace nibble
