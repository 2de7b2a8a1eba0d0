#pragma once

#include "backend/runtime/step/workspace.h"

namespace nibble {

// Launches the kernels that read Workspace::logits: sampling, and log-probabilities. It refers to
// the device and the workspace.
class Sampler {
 public:
  // Token ids from `sampleable` on are padding, and are never sampled.
  Sampler(Device& device, const Workspace& workspace, int sampleable, int slots)
      : device_(device), workspace_(workspace), sampleable_(sampleable), slots_(slots) {}

  int sampleable() const { return sampleable_; }

  // Writes the step's samples to StepInputs::chosen, and to their slots for the next step.
  absl::Status Sample(const StepShape& shape) const {
    if (shape.sampled == 0) return absl::OkStatus();
    const StepInputs inputs = workspace_.Inputs(shape);
    return Execute(device_, SampleParams{shape.sampled, workspace_.vocabulary, sampleable_, slots_},
                   SampleBuffers{workspace_.Logits(shape.sampled), inputs.samples,
                                 workspace_.slots.states(), workspace_.slots.recent(),
                                 inputs.chosen.first(shape.sampled), workspace_.masks.span()});
  }

  // Scores `count` outputs from `first` on. The logits must be those of that slice.
  absl::Status Score(const StepShape& shape, int first, int count) const {
    const StepInputs inputs = workspace_.Inputs(shape);
    return Execute(device_, ScoreParams{count, workspace_.vocabulary},
                   ScoreBuffers{workspace_.Logits(count), inputs.chosen.subspan(first, count),
                                inputs.top_counts.subspan(first, count),
                                workspace_.scores.span().subspan(first, count)});
  }

 private:
  Device& device_;
  const Workspace& workspace_;
  const int sampleable_, slots_;
};

}  // namespace nibble
