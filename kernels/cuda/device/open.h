// The way to a GPU for code that must not see CUDA's headers.
#pragma once

#include <memory>

#include "kernels/spec/device.h"

namespace nibble {

struct CudaOptions {
  int index = 0;
  bool overlap_kernels = true;  // Programmatic dependent launch, where the GPU has it.
  bool deterministic = false;   // A token's sums do not depend on what else a launch holds.
  bool l4_limits = false;       // No more multiprocessors, memory or instructions than an L4 has.
};

// NOT_FOUND if there is no GPU, or if this build has no CUDA. A GPU that is there but unusable
// gives FAILED_PRECONDITION, with the fix.
absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(const CudaOptions& options);

}  // namespace nibble
