#include "backend/runtime/draft/state_commit.h"

#include <vector>

namespace nibble {

size_t StateCommit::LogElements(const ModelSpec& spec) {
  size_t of_token = 0;
  for (const LayerSpec& layer : spec.layers) {
    if (layer.has_recurrence()) of_token += layer.recurrence().heads.log_pitch();
  }
  return of_token;
}

absl::StatusOr<StateCommit> StateCommit::Load(const ModelSpec& spec, const Weights& weights,
                                              Device& device) {
  StateCommit commit;
  for (const LayerSpec& layer : spec.layers) {
    if (!layer.has_recurrence()) continue;
    ++commit.layers_;
    commit.heads_ = layer.recurrence().heads;
  }
  if (commit.layers_ == 0) return commit;

  const auto stack = [&](VectorSpec RecurrenceLayerSpec::*vector) -> absl::StatusOr<Array<float>> {
    std::vector<float> all;
    for (const LayerSpec& layer : spec.layers) {
      if (!layer.has_recurrence()) continue;
      ASSIGN_OR_RETURN(const std::vector<float> values, weights.Vector(layer.recurrence().*vector));
      all.insert(all.end(), values.begin(), values.end());
    }
    return device.CopyOf<float>(all);
  };
  ASSIGN_OR_RETURN(commit.convolution_, stack(&RecurrenceLayerSpec::convolution));
  ASSIGN_OR_RETURN(commit.decay_log_, stack(&RecurrenceLayerSpec::decay_log));
  ASSIGN_OR_RETURN(commit.decay_bias_, stack(&RecurrenceLayerSpec::decay_bias));
  return commit;
}

absl::Status StateCommit::Run(const Pass& pass, std::span<const int32_t> kept) const {
  if (layers_ == 0) return absl::OkStatus();
  const States& states = pass.states;
  return Execute(
      pass.device,
      RecurrenceCommitParams{pass.rows, pass.width, layers_, static_cast<int>(states.pages.size()),
                             heads_, states.pool},
      RecurrenceCommitBuffers{states.log, convolution_.span(), decay_log_.span(),
                              decay_bias_.span(), states.rows, kept, states.pages, states.data});
}

}  // namespace nibble
