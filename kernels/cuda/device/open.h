// The way to a GPU for code that must not see CUDA's headers.
#pragma once

#include <memory>
#include <string>

#include "kernels/spec/device.h"

namespace nibble {

struct CudaOptions {
  int index = 0;
  bool overlap_kernels = true;  // Whether to use PDL, where the GPU has it.
  bool deterministic = false;   // Whether a token's sums must not depend on the batch.
  // Unless it is empty, this names one of kOtherCards, whose SMs, memory and instructions are then
  // all that is used.
  std::string limits;
  // Whether products with FP8 weights may round their inputs to FP8. It is refused on a GPU without
  // wgmma, and beside `deterministic`.
  bool fp8_activations = false;
};

// Returns NOT_FOUND if there is no GPU, or if this build has no CUDA. A GPU that is there but
// unusable gives FAILED_PRECONDITION, with the fix.
absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(const CudaOptions& options);

}  // namespace nibble
