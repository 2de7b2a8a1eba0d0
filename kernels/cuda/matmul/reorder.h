// The input of a matrix that keeps its columns in another order: see MatrixSource::ColumnOrder.
#pragma once

#include "kernels/cuda/matmul/gemm.h"

namespace nibble::cuda {

// Writes a row of `y` for each of the product's tokens or assignments, as its x would have it.
// `orders` is [columns], or [experts][columns]. With routes, it also applies the product's norm,
// whose sums of squares are by token.
cudaError_t LaunchReorder(const Queue& queue, const Gemm& gemm, int rows, const int32_t* orders,
                          Bf16* y);

}  // namespace nibble::cuda
