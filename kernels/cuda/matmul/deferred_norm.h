// RMSNorm without a kernel of its own.
//
// RmsNorm(h) W^T = (1 / rms(h)) * ((weight * h) W^T), and the first factor is one number for each
// token. So whatever writes the residual stream h also writes bf16(weight * h), and the sum of h^2
// over each 16 columns. The next product multiplies the former, adds up the latter, and scales its
// sums by 1 / rms(h), the token's "norm scale", in its epilogue.
#pragma once

#include "base/float16.h"
#include "kernels/cuda/weights/tiles.h"

namespace nibble::cuda {

inline constexpr int kColumnsPerSquare = kTileRows;

// What the writer of the residual stream leaves for the next norm.
struct NormOutput {
  const float* weight = nullptr;  // If it is null, nothing is written.
  Bf16* scaled = nullptr;         // [tokens][columns]
  float* squares = nullptr;       // [tokens][columns / kColumnsPerSquare]
};

// What a product needs to finish the norm of its input, whose columns must be a multiple of 64.
struct NormInput {
  const float* squares = nullptr;  // If it is null, the input has no norm.
  float eps = 0;
};

}  // namespace nibble::cuda
