#pragma once

#include <span>

#include "backend/runtime/blocks/block.h"

namespace nibble {

// Advances the recurrent states at the end of a step that verifies, by the tokens that it keeps.
// One launch takes all layers, so this has a copy of their small weights side by side.
class StateCommit {
 public:
  // The elements of States::log for one token. It is 0 without recurrent layers.
  static size_t LogElements(const ModelSpec& spec);
  static absl::StatusOr<StateCommit> Load(const ModelSpec& spec, const Weights& weights,
                                          Device& device);

  // It does nothing for a model without recurrent layers.
  absl::Status Run(const Pass& pass, std::span<const int32_t> kept) const;

 private:
  int layers_ = 0;
  RecurrentHeads heads_{};
  Array<float> convolution_, decay_log_, decay_bias_;
};

}  // namespace nibble
