// The two halves of a deferred norm as kernels of their own, for where no product can do them.
#pragma once

#include "kernels/cuda/matmul/gemm.h"

namespace nibble::cuda {

// Writes the NormOutput of a residual stream h that a kernel without an Epilogue wrote.
cudaError_t LaunchNormOutput(const Queue& queue, const Bf16* h, int tokens, int columns,
                             const NormOutput& norm);

// Fills queue.norm_scales, for each row of x.
cudaError_t LaunchNormScales(const Queue& queue, const Gemm& gemm);

}  // namespace nibble::cuda
