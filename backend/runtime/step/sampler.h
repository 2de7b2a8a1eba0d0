#pragma once

#include <climits>

#include "backend/runtime/step/workspace.h"

namespace nibble {

// Launches the kernels that read Workspace::logits: sampling, and log-probabilities. It refers to
// the device and the workspace.
class Sampler {
 public:
  // Token ids from `sampleable` on are padding, and are never sampled. `forced_tokens` is as in
  // AcceptParams.
  Sampler(Device& device, const Workspace& workspace, int sampleable, float forced_tokens)
      : device_(device),
        workspace_(workspace),
        sampleable_(sampleable),
        forced_tokens_(forced_tokens) {}

  int sampleable() const { return sampleable_; }

  // Writes the step's samples to StepInputs::chosen, and gives those that are kept to their slots.
  absl::Status Sample(const StepShape& shape) const {
    if (shape.sampled == 0) return absl::OkStatus();
    const StepInputs inputs = workspace_.Inputs(shape);
    const SlotTable& slots = workspace_.slots;
    const std::span<int32_t> tokens = inputs.chosen.first(shape.sampled);
    RETURN_IF_ERROR(Execute(
        device_, SampleParams{shape.sampled, workspace_.vocabulary, sampleable_, slots.size()},
        SampleBuffers{workspace_.Logits(shape.sampled), inputs.samples, slots.states(), tokens,
                      workspace_.masks.span(), inputs.ids}));
    return Execute(
        device_,
        AcceptParams{shape.sampling_rows(), shape.width, slots.size(), workspace_.vocabulary,
                     forced_tokens_},
        AcceptBuffers{.samples = inputs.samples,
                      .tokens = tokens,
                      .ids = inputs.ids.first(shape.width > 1 ? shape.tokens : 0),
                      .sources = inputs.sources.first(shape.decode_only ? 0 : shape.sampled),
                      .states = slots.states(),
                      .recent = slots.recent(),
                      .accepted = slots.accepted(),
                      .kept = inputs.kept,
                      .last_sources = inputs.last_sources});
  }

  // With a forced acceptance, a guess is right if a draft in its place would have been accepted.
  void ForceGuesses(std::span<RowResult> rows) {
    for (RowResult& row : rows) {
      if (forced_tokens_ > 0 && row.guessed)
        row.guessed = ForcedTokens(forced_tokens_, 0, static_cast<int>(guesses_++ % INT_MAX)) > 1;
    }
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
  const int sampleable_;
  const float forced_tokens_;
  int64_t guesses_ = 0;
};

}  // namespace nibble
