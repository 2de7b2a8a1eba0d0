// The arithmetic that turns flags, defaults and free memory into limits and a cache.
#pragma once

#include <cstddef>
#include <string>

#include "backend/options.h"
#include "backend/runtime/cache/cache_layout.h"
#include "backend/runtime/startup/device_profile.h"
#include "backend/runtime/startup/draft_choice.h"

namespace nibble {

struct CacheSize {
  int pages;
  int max_context;
};

// What a vision tower adds to a plan. All are 0 without one.
struct TowerSizes {
  size_t weight_bytes = 0, workspace_bytes = 0;
  int row_tokens = 0;  // A step must have room for a row of so many, beside a token for each slot.
};

// What a model takes on a device, apart from what the driver takes for kernels and graphs.
struct MemoryPlan {
  Limits limits;
  WeightSizes weights;
  size_t workspace_bytes = 0;       // The runtime's: activations, logits and sampler state.
  size_t device_scratch_bytes = 0;  // DeviceProfile::kernel_bytes and layer_bytes
  size_t sequence_bytes = 0;        // The cache of one sequence of limits.max_context tokens.
  int context = 0;                  // The most that the cache will hold of one sequence.
};

// Every error names the flag to change. It refers to the arguments of its constructor.
class Sizing {
 public:
  // `memory` is the device's, before anything was put on it.
  Sizing(const BackendOptions& options, const DeviceProfile& profile, const ModelSpec& spec,
         const DraftChoice& draft, std::string device_name, int page_tokens,
         const MemoryInfo& memory);

  const CacheLayout& layout() const { return layout_; }
  size_t page_bytes() const { return page_bytes_; }

  // These two take the memory that is, or will be, in use for other things than the cache. A
  // step has at least `least_step_tokens`, unless the flag is given.
  absl::StatusOr<Limits> ChooseLimits(size_t used_bytes, int least_step_tokens = 0) const;
  absl::StatusOr<CacheSize> ChooseCache(const Limits& limits, size_t used_bytes) const;

  // The one account of a model's memory, for the real start and for --check. It fails if the
  // weights, the workspaces and a minimal cache do not fit.
  // `weights` are the target's, to which it adds the drafter's.
  absl::StatusOr<MemoryPlan> PlanMemory(const WeightSizes& weights, const AdapterSet& adapters,
                                        const TowerSizes& tower = {}) const;

  // Adds advice to a device's RESOURCE_EXHAUSTED, and passes any other status on.
  absl::Status Explain(const absl::Status& status) const;

 private:
  // Fills in a plan that has only its weights.
  absl::StatusOr<MemoryPlan> PlanSteps(MemoryPlan plan, const AdapterSet& adapters,
                                       const TowerSizes& tower, int least_step_tokens) const;
  bool CanSpare(const MemoryPlan& large, const MemoryPlan& usual) const;
  absl::Status CheckWeights(const WeightSizes& weights) const;
  size_t WorkspaceBytes(const Limits& limits, const AdapterSet& adapters) const;
  // Without pages.
  Capacity CapacityOf(const Limits& limits) const;
  std::string Budget() const;
  std::string OrRaiseBudget() const;

  const BackendOptions& options_;
  const DeviceProfile& profile_;
  const ModelSpec& spec_;
  const DraftChoice& draft_;
  const std::string device_name_;
  const int wanted_context_;
  const CacheLayout layout_;
  const size_t page_bytes_;
  const size_t usable_bytes_;  // The most that any flag could allow.
  const size_t budget_bytes_;
};

}  // namespace nibble
