// The formats of scale * (code - zero). Width and group follow from the tensors' shapes.
#pragma once

#include "backend/checkpoint/tensor_checks.h"

namespace nibble {

// `codes` is the module's qweight, and its weight_packed. The caller validates the result.
absl::StatusOr<MatrixSource> ReadAwqOrGptq(const Tensor& codes, const WantedMatrix& wanted);
absl::StatusOr<MatrixSource> ReadCompressed(const Tensor& codes, const WantedMatrix& wanted);

}  // namespace nibble
