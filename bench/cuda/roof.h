#pragma once

#include "kernels/cuda/launch/queue.h"

namespace nibble::cuda {

// Reads the bytes, a multiple of 16, and does nothing with them.
cudaError_t LaunchRead(const Queue& queue, const void* data, size_t bytes);

// Keeps every tensor core busy with the first 32 KB of `operands`, which are bf16.
cudaError_t LaunchProducts(const Queue& queue, const void* operands, double& operations);

}  // namespace nibble::cuda
