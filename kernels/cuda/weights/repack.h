// The kernels that run while a model loads. All pointers are device memory.
#pragma once

#include "kernels/cuda/launch/queue.h"
#include "kernels/cuda/weights/packing.h"

namespace nibble::cuda {

cudaError_t LaunchRandomWeights(const Queue& queue, MatrixSource::Random random, size_t count,
                                Bf16* weights);

// Writes a dense matrix in the format that `quantize` gives. NF4 has no biases.
cudaError_t LaunchQuantize(const Queue& queue, const StoredMatrix& dense,
                           MatrixSource::Quantize quantize, std::byte* codes, std::byte* scales,
                           std::byte* biases);

cudaError_t LaunchPack(const Queue& queue, const Packer& packer, std::byte* tiles);

}  // namespace nibble::cuda
