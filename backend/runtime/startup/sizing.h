// The arithmetic that turns flags, defaults and free memory into limits and a cache.
#pragma once

#include <cstddef>
#include <string>

#include "backend/options.h"
#include "backend/runtime/blocks/model.h"
#include "backend/runtime/cache/cache_layout.h"
#include "backend/runtime/startup/start.h"

namespace nibble {

struct CacheSize {
  int pages;
  int max_context;
};

// Every error names the flag to change. It refers to the arguments of its constructor.
class Sizing {
 public:
  // `memory` is the device's, before anything was put on it.
  Sizing(const BackendOptions& options, const DeviceProfile& profile, const ModelSpec& spec,
         std::string device_name, int page_tokens, const MemoryInfo& memory);

  const CacheLayout& layout() const { return layout_; }
  size_t page_bytes() const { return page_bytes_; }

  size_t SequenceBytes(const Limits& limits) const;  // The cache of one of the longest.

  absl::Status CheckWeights(const WeightSizes& weights) const;
  // These two take the memory that is, or will be, in use for other things than the cache.
  absl::StatusOr<Limits> ChooseLimits(size_t used_bytes) const;
  absl::StatusOr<CacheSize> ChooseCache(const Limits& limits, size_t used_bytes) const;

  // Adds advice to a device's RESOURCE_EXHAUSTED, and passes any other status on.
  absl::Status Explain(const absl::Status& status) const;

 private:
  // Without pages.
  Capacity CapacityOf(const Limits& limits) const;
  std::string Budget() const;
  std::string OrRaiseBudget() const;

  const BackendOptions& options_;
  const DeviceProfile& profile_;
  const ModelSpec& spec_;
  const std::string device_name_;
  const int wanted_context_;
  const CacheLayout layout_;
  const size_t page_bytes_;
  const size_t usable_bytes_;  // The most that any flag could allow.
  const size_t budget_bytes_;
};

}  // namespace nibble
