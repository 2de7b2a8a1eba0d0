// Loads a model onto a device, and sizes the limits and the cache to fit.
#pragma once

#include <cstddef>
#include <limits>
#include <memory>
#include <string>

#include "backend/backend.h"
#include "backend/options.h"
#include "backend/runtime/blocks/block.h"
#include "backend/runtime/blocks/plain_blocks.h"

namespace nibble {

// The defaults of --max-running and --max-batch-tokens. On a CPU a step's time grows with its
// tokens from the first few on, so large steps would only stall the streams.
inline constexpr int kGpuSlots = 256, kGpuBatchTokens = 4096, kCpuSlots = 8, kCpuBatchTokens = 128;

// What differs between kinds of device.
struct DeviceProfile {
  // Defaults for the flags.
  int slots = 0;
  int max_batch_tokens = 0;

  // The share of the device's memory that the back end may take in all, and the flag that sets it,
  // if one does.
  double memory_fraction = 1;
  const char* memory_flag = nullptr;
  // Without --kv-cache-tokens the cache takes this share of what is left of that, up to a limit.
  double cache_share = 1;
  size_t max_cache_bytes = std::numeric_limits<size_t>::max();

  // The length of the prompt that runs once before the cache is sized, to load the kernels.
  int warm_up_tokens = 1;
  LayerBuilder build_layers = BuildPlainLayers;
  std::string driver;  // As BackendInfo has it.
};

// An error's message is for the operator: it names the file, key or flag, and what to do.
absl::StatusOr<std::unique_ptr<Backend>> StartBackend(std::unique_ptr<Device> device,
                                                      const DeviceProfile& profile,
                                                      const BackendOptions& options);

}  // namespace nibble
