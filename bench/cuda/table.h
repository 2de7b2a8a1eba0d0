// The kernel table of docs/benchmarks.md, and the roof that it is held against.
#pragma once

#include "bench/cuda/timing.h"

namespace nibble::cuda {

struct Roof {
  double bytes_per_second, flops_per_second;
};

absl::StatusOr<Roof> MeasureRoof(CudaDevice& device);

// In Markdown: a layer's products in each format, for 1 to 8,192 tokens.
absl::Status PrintTable(CudaDevice& device);

}  // namespace nibble::cuda
