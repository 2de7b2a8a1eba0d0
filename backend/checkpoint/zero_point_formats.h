// Reads AWQ, GPTQ and compressed-tensors, whose weights are scale * (code - zero point). The bit
// width and the group size follow from the tensors' shapes.
#pragma once

#include "backend/checkpoint/tensor_checks.h"

namespace nibble {

// `codes` is the module's qweight for AWQ and GPTQ, and its weight_packed for compressed-tensors.
// The caller validates the result.
absl::StatusOr<MatrixSource> ReadAwqOrGptq(const Tensor& codes, const WantedMatrix& wanted);
absl::StatusOr<MatrixSource> ReadCompressed(const Tensor& codes, const WantedMatrix& wanted);

}  // namespace nibble
