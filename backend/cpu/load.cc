#include "backend/cpu/load.h"

#include <utility>

#include "backend/runtime/startup/start.h"
#include "kernels/cpu/open.h"

namespace nibble {

absl::StatusOr<std::unique_ptr<Backend>> LoadCpuBackend(const BackendOptions& options) {
  ASSIGN_OR_RETURN(std::unique_ptr<Device> device, OpenCpuDevice(options.threads));
  // The host has other work too, so the cache takes a small part of its free memory.
  const DeviceProfile profile{.slots = kCpuSlots,
                              .max_batch_tokens = kCpuBatchTokens,
                              .cache_share = 0.25,
                              .max_cache_bytes = size_t{4} << 30};
  return StartBackend(std::move(device), profile, options);
}

}  // namespace nibble
