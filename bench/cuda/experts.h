#pragma once

#include "bench/cuda/timing.h"

namespace nibble::cuda {

// Prints a row for each kernel of a Qwen3-30B-A3B mixture, under both route patterns.
absl::Status TimeExperts(CudaDevice& device, const Options& options);

}  // namespace nibble::cuda
