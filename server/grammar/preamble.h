#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "server/grammar/constraint.h"
#include "server/grammar/output_format.h"
#include "server/grammar/vocabulary.h"

namespace nibble {

// A Preamble in one model's tokens. It never changes.
class CompiledPreamble {
 public:
  static absl::StatusOr<CompiledPreamble> Create(const Preamble& preamble,
                                                 const Vocabulary& vocabulary);

  // Follows the preamble, and then leaves the answer to `value`, or after an escape to `escaped`.
  // This object must outlive it.
  std::unique_ptr<Matcher> Before(std::unique_ptr<Matcher> value,
                                  std::unique_ptr<Matcher> escaped) const;

 private:
  class Follower;

  std::string reasoning_end_;
  std::vector<int32_t> reasoning_start_, escape_;
  std::vector<int32_t> newlines_;  // The tokens that may follow the reasoning.
  // By how many bytes of reasoning_end_ the text ends with. No token runs past the marker, since
  // the rest of it would be an unchecked start of the value.
  std::vector<TokenMask> reasoning_masks_;
  const Tokenizer* tokenizer_ = nullptr;
  int mask_words_ = 0;
};

}  // namespace nibble
