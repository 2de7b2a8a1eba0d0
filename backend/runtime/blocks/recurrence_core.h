#pragma once

#include <span>

#include "backend/runtime/blocks/block.h"

namespace nibble {

// A recurrent layer between its projections, which its plain and its fused block share.
class RecurrenceCore {
 public:
  // Where a projection's result starts, and how far apart its tokens are.
  struct Input {
    std::span<const Bf16> from;
    int pitch;
  };
  struct Inputs {
    Input qkv, gate, decay, beta;
  };

  static absl::StatusOr<RecurrenceCore> Load(const RecurrenceLayerSpec& spec, int layer,
                                             Loader& loader);

  // Returns its result, in Scratch::attended.
  absl::StatusOr<std::span<const Bf16>> Run(const Pass& pass, const Inputs& inputs) const;

 private:
  RecurrentHeads heads_{};
  int layer_ = 0;
  float eps_ = 0;
  Array<float> convolution_, decay_log_, decay_bias_, norm_weight_;
};

}  // namespace nibble
