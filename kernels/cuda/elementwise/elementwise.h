// The launches of the kernels that have one form only.
#pragma once

#include "kernels/cuda/launch/queue.h"
#include "kernels/cuda/matmul/gemm.h"
#include "kernels/spec/adapters.h"
#include "kernels/spec/attention.h"
#include "kernels/spec/elementwise.h"
#include "kernels/spec/linear.h"
#include "kernels/spec/rope.h"

namespace nibble::cuda {

cudaError_t LaunchEmbedding(const Queue& queue, const TiledMatrix& matrix, float scale,
                            const EmbeddingBuffers& buffers);

// Copies rows, and fills the rest of each with zeros.
cudaError_t LaunchPad(const Queue& queue, const Bf16* x, int rows, int columns, Bf16* y,
                      int padded_columns);

// Writes the NormOutput of a residual stream that no fused product wrote.
cudaError_t LaunchNormOutput(const Queue& queue, const Bf16* h, int tokens, int columns,
                             const NormOutput& norm);

}  // namespace nibble::cuda
