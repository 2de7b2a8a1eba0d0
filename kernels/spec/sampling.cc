#include "kernels/spec/sampling.h"

#include "kernels/spec/sizes.h"

namespace nibble {

absl::Status SampleParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents("sample", {{"rows", rows}, {"vocabulary", vocabulary}}));
  RETURN_IF_ERROR(CheckExtents("sample", {{"slots", slots}, {"vocabulary", vocabulary}}));
  if (sampleable <= 0 || sampleable > vocabulary) {
    return Invalid("sample: sampleable must be from 1 to the vocabulary (", vocabulary,
                   "), but is ", sampleable);
  }
  return absl::OkStatus();
}

size_t SampleParams::output_elements() const { return rows; }

absl::Status ScoreParams::Validate() const {
  return CheckExtents("score", {{"rows", rows}, {"vocabulary", vocabulary}});
}

size_t ScoreParams::output_elements() const { return rows; }

}  // namespace nibble
