#pragma once

#include "kernels/cuda/matmul/gemm.h"

namespace nibble::cuda {

// The bytes of a row of x in FP8.
inline int Fp8Pitch(const TiledMatrix& matrix) { return RoundUp(matrix.columns, kFp8StepColumns); }

// Rounds each row of the product's x, times 448 / max|x|, to E4M3, and makes `gemm` read that copy
// with a WgmmaPlan::fp8. The x must be an IsGemmInput, and `copy` have Fp8Pitch for each row. The
// factors that undo the scaling, and finish a deferred norm, go to queue.norm_scales.
cudaError_t LaunchRoundToFp8(const Queue& queue, Gemm& gemm, Bf16* copy);

}  // namespace nibble::cuda
