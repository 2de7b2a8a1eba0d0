// Kernels that copy a product's input into the form that the products read: aligned, padded with
// zeros to whole tiles, and in the matrix's column order.
#pragma once

#include "kernels/cuda/matmul/gemm.h"

namespace nibble::cuda {

cudaError_t LaunchPad(const Queue& queue, const Bf16* x, int rows, int columns, Bf16* y);

// Writes a row of `y` for each of the product's tokens or assignments, with its columns in the
// order of MatrixSource::ColumnOrder. `orders` is [columns], or [experts][columns] for a routed
// product. A routed product's norm is applied here too, because its sums of squares are by token
// and `y` is by assignment.
cudaError_t LaunchReorder(const Queue& queue, const Gemm& gemm, int rows, const int32_t* orders,
                          Bf16* y);

}  // namespace nibble::cuda
