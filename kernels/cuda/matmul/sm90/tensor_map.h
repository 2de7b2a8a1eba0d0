// Descriptions of global memory for Hopper's tensor copy engine.
#pragma once

#include <cuda.h>

#include "kernels/cuda/matmul/gemm.h"

namespace nibble::cuda {

// Rows of `columns` values. A box is `lines` swizzled lines of 64, with zeros past the last row.
cudaError_t MakeLineMap(const Bf16* data, uint64_t rows, uint64_t columns, int lines,
                        CUtensorMap& map);

struct QmmMaps {
  // By word of a tile, tile of a row unit, row unit and matrix. A box is one stage's.
  CUtensorMap weights;
  CUtensorMap x;  // Only for a dense product.
};
cudaError_t MakeQmmMaps(const Gemm& gemm, const GemmPlan& plan, QmmMaps& maps);

}  // namespace nibble::cuda
