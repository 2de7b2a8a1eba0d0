// Reads NVFP4 and MXFP4, whose codes are E2M1. The producers agree on the bytes, but not on the
// names, nor on what NVFP4's global scale means.
#pragma once

#include "backend/checkpoint/tensor_checks.h"

namespace nibble {

// `codes` is U8: ModelOpt's weight, or compressed-tensors' weight_packed.
absl::StatusOr<Pieces> ReadFp4(const Tensor& codes, const WantedMatrix& wanted);
// `codes` is U32, and `scales` U8.
absl::StatusOr<Pieces> ReadMlxFp4(const Tensor& codes, const Tensor& scales,
                                  const WantedMatrix& wanted);

}  // namespace nibble
