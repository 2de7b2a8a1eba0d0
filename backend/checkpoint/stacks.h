// Cuts a tensor that stacks the matrices of several experts.
#pragma once

#include "backend/checkpoint/tensor_checks.h"

namespace nibble {

// Returns the pieces of `stack`, which has all the rows of `wanted` and scales that follow the
// order of its weights. Errors name `codes`.
absl::StatusOr<Pieces> SplitStack(MatrixSource stack, const Tensor& codes,
                                  const WantedMatrix& wanted);

// Returns `source` with float scales in place of its double-quantized (nested) ones. It appends
// them to `decoded`.
MatrixSource WithDecodedScales(MatrixSource source, DecodedScales& decoded);

}  // namespace nibble
