#pragma once

#include "bench/cuda/timing.h"

namespace nibble::cuda {

// Prints a Markdown table of the attention kernels' rates, for the heads of each benchmark shape.
absl::Status TimeAttention(CudaDevice& device);

}  // namespace nibble::cuda
