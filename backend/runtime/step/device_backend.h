#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "backend/options.h"
#include "backend/runtime/blocks/model.h"
#include "backend/runtime/cache/kv_cache.h"
#include "backend/runtime/step/decode_graphs.h"
#include "backend/runtime/step/forward_pass.h"
#include "backend/runtime/step/plan_check.h"
#include "backend/runtime/step/sampler.h"
#include "backend/runtime/step/speculator.h"
#include "backend/runtime/step/workspace.h"

namespace nibble {

// The Backend of every device. Its job is the protocol of the device's queue. A step is one upload
// of its inputs, the forward pass, the sampler, one download of the tokens (and one of the scores,
// if any are wanted) and a fence. A decode-only step replays a CUDA graph of the middle two. A
// piece of the vision tower's work follows the forward pass, or is all of a step.
//
// A step with masked rows replays the same graph with every row of the sampler skipped. Sample then
// uploads the masks and launches the sampler, and all that follows it, again.
class DeviceBackend final : public Backend {
 public:
  // The workspace, the model and the tower, which may be null, are `device`'s. Call SetCache before
  // anything else.
  DeviceBackend(std::shared_ptr<Device> device, Workspace workspace, Model model,
                std::unique_ptr<Tower> tower, Speculation speculation, CacheLayout layout,
                const Limits& limits, const BackendOptions& options);
  ~DeviceBackend() override;

  // Replaces the cache, and the graphs that refer to it. Slots become unused. No step may be
  // outstanding, and `max_context` is within the limits.
  absl::Status SetCache(int pages, int max_context);

  const Capacity& capacity() const override { return capacity_; }
  const BackendInfo& info() const override { return model_.info; }
  BackendInfo& mutable_info() { return model_.info; }
  std::optional<GpuMemory> gpu_memory() const override;
  absl::Status LoadAdapter(int adapter, const PackedAdapter& weights) override {
    return model_.adapters.Load(*device_, adapter, weights);
  }
  absl::Status Forward(const StepPlan& plan) override;
  absl::Status Sample(std::span<const RowMask> masks) override;
  absl::StatusOr<std::optional<MaskedDrafts>> Drafts() override;
  absl::StatusOr<bool> IdleUntilSample() override;
  absl::StatusOr<std::optional<StepResult>> Wait(absl::Time deadline) override;

 private:
  // What Sample and Wait need to know of a step. It goes with the Staging of the same index.
  struct Step {
    StepShape shape;
    StepPacking packing;
    LinearPath path = LinearPath::kGemv;
  };

  absl::Status Enqueue(const StepPlan& plan, int index);
  absl::Status EnqueueMasked(std::span<const RowMask> masks, Step& step, const Staging& staging);
  absl::Status EnqueueResults(const Step& step, const Staging& staging);
  // Samples from the first slice of logits, and lets the states and the drafter catch up.
  absl::Status SampleAndEnd(const StepShape& shape);
  absl::Status Score(const StepShape& shape);
  StepInputs Staged(const Step& step, const Staging& staging) const;
  absl::Status Fail(const absl::Status& cause);

  std::shared_ptr<Device> device_;  // First, since all that follows holds its memory.
  Workspace workspace_;
  Model model_;
  std::unique_ptr<Tower> tower_;
  Speculation speculation_;
  const Limits limits_;
  const bool captures_graphs_;

  KvCache cache_;
  Capacity capacity_;
  PlanChecker checker_;
  ForwardPass forward_;
  Sampler sampler_;
  Speculator speculator_;
  DecodeGraphs graphs_;  // Last, since they refer to all of the above.

  std::array<Step, kMaxOutstanding> steps_;
  int oldest_ = 0, outstanding_ = 0;
  std::optional<int> awaits_masks_;  // The index of the step that is waiting for Sample.
  absl::Status failure_;
};

}  // namespace nibble
