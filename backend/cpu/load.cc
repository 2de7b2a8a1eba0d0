#include "backend/cpu/load.h"

#include <utility>

#include "backend/runtime/startup/start.h"
#include "kernels/cpu/open.h"

namespace nibble {

// On a CPU a step's time grows with its tokens from the first few on, so large steps would only
// stall the streams. The host has other work too, so the cache takes a small part of its free
// memory.
DeviceProfile CpuProfile() {
  return {
      .slots = 8, .max_batch_tokens = 128, .cache_share = 0.25, .max_cache_bytes = size_t{4} << 30};
}

absl::Status CheckCpuOptions(const BackendOptions& options) {
  if (!options.fp8_activations) return absl::OkStatus();
  return Invalid(
      "--activations fp8 needs the tensor cores of a Hopper GPU, such as an H100, but the device "
      "is the CPU");
}

absl::StatusOr<std::unique_ptr<Backend>> LoadCpuBackend(const BackendOptions& options) {
  ASSIGN_OR_RETURN(std::unique_ptr<Device> device, OpenCpuDevice(options.threads));
  return StartBackend(std::move(device), CpuProfile(), options);
}

}  // namespace nibble
