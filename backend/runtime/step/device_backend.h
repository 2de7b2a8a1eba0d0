#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "backend/options.h"
#include "backend/runtime/blocks/model.h"
#include "backend/runtime/cache/cache_layout.h"
#include "backend/runtime/step/plan_check.h"
#include "backend/runtime/step/step_inputs.h"
#include "backend/runtime/step/workspace.h"

namespace nibble {

// The Backend of every device. A step is one upload of its inputs, the blocks, the head and the
// sampler, one download of the tokens (and one of the scores, if any are wanted) and a fence. Steps
// of decode rows alone are padded to a bucket, and replay that bucket's recording: one for steps
// with adapters, and one that spends nothing on them.
//
// A step with masked rows replays the same recording with every row of the sampler skipped, and
// Sample launches the sampler again.
class DeviceBackend final : public Backend {
 public:
  // The workspace and the model are `device`'s. Call SetCache before anything else.
  DeviceBackend(std::shared_ptr<Device> device, Workspace workspace, Model model,
                CacheLayout layout, const Limits& limits, const BackendOptions& options);
  ~DeviceBackend() override;

  // Replaces the cache, and the recordings that refer to it. Slots become unused. No step may be
  // outstanding, and `max_context` is within the limits.
  absl::Status SetCache(int pages, int max_context);

  const Capacity& capacity() const override { return capacity_; }
  const BackendInfo& info() const override { return model_.info; }
  BackendInfo& mutable_info() { return model_.info; }
  std::optional<GpuMemory> gpu_memory() const override;
  absl::Status Forward(const StepPlan& plan) override;
  absl::Status Sample(std::span<const RowMask> masks) override;
  absl::StatusOr<bool> IdleUntilSample() override;
  absl::StatusOr<std::optional<StepResult>> Wait(absl::Time deadline) override;

 private:
  struct Bucket {
    int rows;
    std::unique_ptr<Recording> recording;
    std::unique_ptr<Recording> with_adapters;  // Null if the model has none.
  };
  // What Sample and Wait need to know of a step. It goes with the Staging of the same index.
  struct Step {
    StepShape shape;
    StepPacking packing;
    LinearPath path = LinearPath::kGemv;
  };

  absl::Status Enqueue(const StepPlan& plan, Step& step, const Staging& staging);
  absl::Status EnqueueMasked(std::span<const RowMask> masks, Step& step, const Staging& staging);
  absl::Status EnqueueResults(const Step& step, const Staging& staging);
  // From the embedding to the first slice of logits, which holds those of every sample.
  absl::Status RunToLogits(const StepShape& shape);
  // Whether the last block can leave out the tokens whose logits nobody wants.
  bool EndsGathered(const StepShape& shape) const;
  // The last block and the head, for such a step.
  absl::Status RunGathered(const StepShape& shape, const Pass& whole);
  // The sampler and the other slices, with the scores if `scored`.
  absl::Status RunFromLogits(const StepShape& shape, bool scored);
  Pass PassOf(const StepShape& shape);
  // The slice that begins at output `first`.
  absl::Status RunHead(const StepShape& shape, int first);
  absl::Status RunSampler(const StepInputs& inputs);
  // Scores `count` outputs from `first` on, whose logits are in the workspace.
  absl::Status Score(const StepInputs& inputs, int first, int count);
  StepInputs InputsIn(const Array<std::byte>& block, const StepShape& shape) const;
  std::span<float> Logits(int rows) const;
  absl::Status Fail(const absl::Status& cause);

  std::shared_ptr<Device> device_;  // First, since all that follows holds its memory.
  Workspace workspace_;
  Model model_;
  const CacheLayout layout_;
  const Limits limits_;
  const int sampleable_tokens_;
  const bool record_;

  Capacity capacity_;
  PlanChecker checker_;
  Array<Bf16> slabs_;               // One after the other.
  std::vector<LayerCache> caches_;  // By layer. PassOf sets what depends on the step.
  std::vector<Bucket> buckets_;     // Ascending; empty unless `record_`.

  std::array<Step, kMaxOutstanding> steps_;
  int oldest_ = 0, outstanding_ = 0;
  std::optional<int> awaits_masks_;  // The index of the step that does.
  absl::Status failure_;
};

}  // namespace nibble
