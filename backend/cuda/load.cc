#include "backend/cuda/load.h"

#include <utility>

#include "backend/cuda/fused_blocks.h"
#include "backend/runtime/start.h"

namespace nibble {

absl::StatusOr<std::unique_ptr<Backend>> LoadCudaBackend(std::unique_ptr<Device> device,
                                                         const BackendOptions& options) {
  const DeviceProfile profile{.slots = 256,
                              .max_batch_tokens = 4096,
                              .memory_fraction = options.gpu_memory_fraction,
                              .memory_flag = "--gpu-memory-fraction",
                              .warm_up_tokens = 512,
                              .build_layers = options.fusion ? BuildFusedLayers : BuildPlainLayers};
  return StartBackend(std::move(device), profile, options);
}

}  // namespace nibble
