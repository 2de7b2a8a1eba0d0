// Linked in place of the back end when the build has no CUDA compiler.
#include "backend/cuda/load.h"

namespace nibble {

absl::StatusOr<std::unique_ptr<Backend>> LoadCudaBackend(std::unique_ptr<Device>,
                                                         const BackendOptions&) {
  return absl::UnimplementedError("this build has no CUDA back end");
}

}  // namespace nibble
