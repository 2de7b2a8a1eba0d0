#include "backend/cuda/load.h"

#include <utility>

#include "backend/cuda/fused_blocks.h"
#include "backend/runtime/startup/start.h"

#include <cuda_runtime_api.h>

namespace nibble {

absl::StatusOr<std::unique_ptr<Backend>> LoadCudaBackend(std::unique_ptr<Device> device,
                                                         const BackendOptions& options) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  const DeviceProfile profile{
      .slots = kGpuSlots,
      .max_batch_tokens = kGpuBatchTokens,
      .memory_fraction = options.gpu_memory_fraction,
      .memory_flag = "--gpu-memory-fraction",
      .warm_up_tokens = 512,
      .build_layers = options.fusion ? BuildFusedLayers : BuildPlainLayers,
      .driver = absl::StrCat("CUDA ", driver / 1000, ".", driver % 1000 / 10)};
  return StartBackend(std::move(device), profile, options);
}

}  // namespace nibble
