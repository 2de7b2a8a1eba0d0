#pragma once

#include <cstddef>
#include <functional>
#include <limits>
#include <memory>
#include <string>

#include "backend/runtime/blocks/plain_blocks.h"
#include "backend/runtime/draft/drafter.h"
#include "backend/runtime/startup/weight_sizes.h"

namespace nibble {

// What differs between kinds of device.
struct DeviceProfile {
  // Defaults for the flags.
  int slots = 0;
  int max_batch_tokens = 0;
  // If set, that last default rises as far as this, where the memory can be spared.
  int (*large_step_tokens)(const ModelSpec&) = nullptr;

  // The share of the device's memory that the back end may take in all, and the flag that sets it,
  // if one does.
  double memory_fraction = 1;
  const char* memory_flag = nullptr;
  // Without --kv-cache-tokens the cache takes this share of what is left of that, up to a limit.
  double cache_share = 1;
  size_t max_cache_bytes = std::numeric_limits<size_t>::max();

  // The memory that a matrix takes on the device.
  size_t (*matrix_bytes)(const MatrixShape&) = LeastBytes;
  // The memory that the device's kernels take beside the runtime's workspace, and that each call of
  // `build_layers` does.
  size_t (*kernel_bytes)(const WeightSizes&) = [](const WeightSizes&) { return size_t{0}; };
  size_t (*layer_bytes)(const ModelSpec&, const Limits&) = [](const ModelSpec&, const Limits&) {
    return size_t{0};
  };

  // The length of the prompt that runs once before the cache is sized, to load the kernels.
  int warm_up_tokens = 1;
  LayerBuilder build_layers = BuildPlainLayers;
  // If set, the back end drafts with what this makes of its drafter. Tests watch one through it.
  std::function<std::unique_ptr<Drafter>(std::unique_ptr<Drafter>)> wrap_drafter;
  std::string driver;  // As BackendInfo has it.
};

}  // namespace nibble
