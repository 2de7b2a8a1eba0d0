#include "kernels/spec/sampling.h"

#include "kernels/spec/buffer_check.h"
#include "kernels/spec/sizes.h"

namespace nibble {

absl::Status SampleParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents("sample", {{"rows", rows}, {"vocabulary", vocabulary}}));
  RETURN_IF_ERROR(CheckExtents("sample", {{"slots", slots}, {"vocabulary", vocabulary}}));
  RETURN_IF_ERROR(CheckExtents("sample", {{"rows", rows}, {"token_pitch", token_pitch}}));
  if (sampleable <= 0 || sampleable > vocabulary) {
    return Invalid("sample: sampleable must be from 1 to the vocabulary (", vocabulary,
                   "), but is ", sampleable);
  }
  return absl::OkStatus();
}

size_t SampleParams::output_elements() const { return Elements(rows - 1, token_pitch) + 1; }

absl::Status SampleBuffers::Check(const SampleParams& params) const {
  const size_t row_count = params.rows, vocabulary = params.vocabulary;
  const bool reduced = !token_ids.empty();
  const size_t whole_masks = RoundUp<size_t>(masks.size(), MaskWords(params.vocabulary));
  return CheckBuffers(params.kName,
                      {{"logits", logits.size(), row_count * params.vocabulary},
                       {"rows", rows.size(), row_count},
                       {"states", states.size(), reduced ? 0 : params.slots * vocabulary},
                       {"token_ids", token_ids.size(), reduced ? vocabulary : 0},
                       {"tokens", tokens.size(), params.output_elements()},
                       {"masks", masks.size(), whole_masks}});
}

absl::Status ScoreParams::Validate() const {
  return CheckExtents("score", {{"rows", rows}, {"vocabulary", vocabulary}});
}

size_t ScoreParams::output_elements() const { return rows; }

absl::Status ScoreBuffers::Check(const ScoreParams& params) const {
  const size_t rows = params.rows;
  return CheckBuffers(params.kName, {{"logits", logits.size(), rows * params.vocabulary},
                                     {"tokens", tokens.size(), rows},
                                     {"top_counts", top_counts.size(), rows},
                                     {"scores", scores.size(), params.output_elements()}});
}

}  // namespace nibble
