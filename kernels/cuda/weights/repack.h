// The kernels that run while a model loads. All pointers are device memory.
#pragma once

#include "kernels/cuda/launch/queue.h"
#include "kernels/cuda/weights/packing.h"

namespace nibble::cuda {

cudaError_t LaunchRandomWeights(const Queue& queue, MatrixSource::Random random, size_t count,
                                Bf16* weights);

// Writes a dense matrix in affine4 or in NF4, which has no biases.
cudaError_t LaunchQuantize(const Queue& queue, const StoredMatrix& dense,
                           MatrixSource::Quantize quantize, std::byte* codes, std::byte* scales,
                           std::byte* biases);

// Writes it in NVFP4 or in FP8, which has no scales, and a factor for each row.
cudaError_t LaunchQuantizeRows(const Queue& queue, const StoredMatrix& dense, bool nvfp4,
                               std::byte* codes, std::byte* scales, float* factors);

cudaError_t LaunchPack(const Queue& queue, const Packer& packer, std::byte* tiles);

}  // namespace nibble::cuda
