#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "backend/capacity.h"
#include "backend/step.h"
#include "base/status.h"

namespace nibble {

struct PackedAdapter;

struct BackendInfo {
  std::string architecture;  // config.json's model_type
  std::string device;
  std::vector<std::string> weight_formats;  // Sorted.
  int vocabulary_size = 0;                  // The rows of the LM head.
  int64_t weight_bytes = 0;
  int64_t workspace_bytes = 0;  // It includes the CUDA graphs, and the driver's memory for kernels.
  int64_t cache_bytes = 0;
  std::string drafter = "none";  // Or "lookup", "mtp", "eagle3", "dflash" or "assistant".
  std::string driver;            // Such as "CUDA 13.0". Empty on a CPU.
  // Or why it takes none, in words for a caller.
  absl::StatusOr<ImageFormat> images = absl::NotFoundError(kNoTower);
};

struct GpuMemory {
  int64_t used_bytes = 0, total_bytes = 0;
};

// A loaded model on a device. It knows pages and slots, but no requests. One thread drives it.
// Steps run in order, and at most kMaxOutstanding may be between Forward and Wait.
class Backend {
 public:
  static constexpr int kMaxOutstanding = 2;

  virtual ~Backend() = default;

  virtual const Capacity& capacity() const = 0;
  virtual const BackendInfo& info() const = 0;
  // Returns nothing if there is no GPU, or it does not answer. Any thread may call it.
  virtual std::optional<GpuMemory> gpu_memory() const { return std::nullopt; }
  // Replaces what one of BackendOptions::adapter_places holds. `adapter` counts as StepRow's does.
  // One more thread may call this while steps run, if no outstanding step has that adapter.
  virtual absl::Status LoadAdapter(int /*adapter*/, const PackedAdapter& /*weights*/) {
    return absl::UnimplementedError("this back end has no places for adapters");
  }

  // Validates the plan and starts it. A GPU returns at once; the CPU returns when it is done.
  // INVALID_ARGUMENT leaves the back end as it was; any other error is final.
  virtual absl::Status Forward(const StepPlan& plan) = 0;
  // A step with masked rows stops before its sampler, and this lets it go on: it must come before
  // the next Forward, and before that step's Wait. It takes a mask for each masked row, in order,
  // and fails as Forward does.
  virtual absl::Status Sample(std::span<const RowMask> masks) = 0;
  // The drafts of the step that awaits Sample, or nothing if the device has yet to make them. It
  // does so before it runs the step's layers. This does not wait.
  virtual absl::StatusOr<std::optional<MaskedDrafts>> Drafts() = 0;
  // Whether the device has nothing left to do until Sample.
  virtual absl::StatusOr<bool> IdleUntilSample() = 0;
  // The result of the oldest outstanding step, or nothing if it is not done by the deadline.
  virtual absl::StatusOr<std::optional<StepResult>> Wait(absl::Time deadline) = 0;
};

}  // namespace nibble
