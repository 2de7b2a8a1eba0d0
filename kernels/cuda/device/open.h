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

// Refuses the options that no GPU could serve together.
inline absl::Status CheckCudaOptions(const CudaOptions& options) {
  if (!options.fp8_activations) return absl::OkStatus();
  if (options.deterministic) {
    return Invalid(
        "--deterministic cannot go with --activations fp8, under which a token's result depends on "
        "the size of its step");
  }
  if (options.limits.empty()) return absl::OkStatus();
  return Invalid(
      "--activations fp8 needs the tensor cores of a Hopper GPU, but --gpu-limits imitates "
      "another");
}

// Returns NOT_FOUND if there is no GPU, or if this build has no CUDA. A GPU that is there but
// unusable gives FAILED_PRECONDITION, with the fix.
absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(const CudaOptions& options);

}  // namespace nibble
