// Linked in place of the kernels when the build has no CUDA compiler.
#include "kernels/cuda/device/open.h"

namespace nibble {

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(const CudaOptions&) {
  return absl::NotFoundError(
      "this build has no CUDA back end; on a host with a GPU, run scripts/setup and build again");
}

}  // namespace nibble
