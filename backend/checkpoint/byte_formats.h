// Reads FP8 and int8, which have a byte for each weight and a scale for each block, row or tensor.
#pragma once

#include "backend/checkpoint/tensor_checks.h"

namespace nibble {

// `codes` is F8_E4M3 or I8, as transformers, compressed-tensors and ModelOpt write it.
absl::StatusOr<Pieces> ReadFp8OrInt8(const Tensor& codes, const WantedMatrix& wanted);
// MLX packs four codes into each U32.
absl::StatusOr<Pieces> ReadMlxMxfp8(const Tensor& codes, const Tensor& scales,
                                    const WantedMatrix& wanted);

}  // namespace nibble
