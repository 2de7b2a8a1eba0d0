// The GPU memory that a CudaDevice takes for itself. This header needs none of CUDA's, so that a
// model can be sized on a host without a GPU.
#pragma once

#include <cstddef>

#include "kernels/cuda/launch/gpu_limits.h"

namespace nibble::cuda {

// The bytes of each allocation.
struct OwnMemory {
  size_t scratch, mailboxes, arrivals, norm_scales, signal;  // Queue describes these.
  size_t padded_input;     // For a copy of an input whose columns do not fill whole tiles.
  size_t reordered_input;  // For a copy of an input in its matrix's column order, or in FP8.

  constexpr size_t total() const {
    return scratch + mailboxes + arrivals + norm_scales + signal + padded_input + reordered_input;
  }
};

// `copies_inputs` says whether GpuLimits::fp8_activations is set, or a matrix outside the expert
// banks has a MatrixSource::ColumnOrder. For the latter, the device allocates `reordered_input`
// when it loads the first such matrix. It allocates all else when it opens.
constexpr OwnMemory OwnMemoryOf(bool copies_inputs) {
  return {.scratch = kScratchBytes,
          .mailboxes = kMailboxBytes,
          .arrivals = kArrivalCounters * sizeof(unsigned),
          .norm_scales = kMaxNormTokens * sizeof(float),
          .signal = sizeof(unsigned),
          .padded_input = kPaddingBytes,
          .reordered_input = copies_inputs ? size_t{kReorderBytes} : 0};
}

}  // namespace nibble::cuda
