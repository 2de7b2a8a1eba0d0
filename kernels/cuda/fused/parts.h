// What the files of this folder share. `kernel` is the name that errors give.
#pragma once

#include "kernels/cuda/fused/fused.h"

namespace nibble::cuda {

absl::Status CheckState(const char* kernel, const NormState& state, size_t tokens, size_t width);

// Checks the buffers, and returns the epilogue that adds to the residual stream. Every fused write
// of that stream is made here. It prepares the next norm unless `next_weight` is empty.
absl::StatusOr<Epilogue> ResidualEpilogue(const char* kernel, size_t tokens, size_t width,
                                          std::span<Bf16> residual,
                                          std::span<const float> next_weight,
                                          const NormState& state);

// Checks the buffers, and launches a product of the normed residual stream, with its adapters.
absl::Status ProjectWithNorm(const char* kernel, CudaDevice& device, const LinearSpec& spec,
                             const NormedProjection& input, const Epilogue& epilogue);

}  // namespace nibble::cuda
