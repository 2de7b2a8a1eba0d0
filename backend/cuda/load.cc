#include "backend/cuda/load.h"

#include <utility>

#include "backend/cuda/fused_blocks.h"
#include "backend/cuda/profile.h"
#include "backend/runtime/startup/start.h"

#include <cuda_runtime_api.h>

namespace nibble {

absl::StatusOr<std::unique_ptr<Backend>> LoadCudaBackend(std::unique_ptr<Device> device,
                                                         const BackendOptions& options) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  DeviceProfile profile = GpuProfile(options);
  if (options.fusion) profile.build_layers = BuildFusedLayers;
  profile.driver = absl::StrCat("CUDA ", driver / 1000, ".", driver % 1000 / 10);
  return StartBackend(std::move(device), profile, options);
}

}  // namespace nibble
