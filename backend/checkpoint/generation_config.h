#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/sampling_fields.h"
#include "base/status.h"

namespace nibble {

class Checkpoint;

// How a checkpoint's authors want it to generate.
struct GenerationConfig {
  // The union of generation_config.json's and config.json's, sorted. The tokenizer may name one
  // more. They are not negative, but are not checked against the vocabulary.
  std::vector<int32_t> eos_tokens;

  // Defaults for what a request leaves unset. The temperature is 0 if do_sample is false.
  SamplingOverrides sampling;

  // The first list is never generated, and the second never begins an answer. The ids are not
  // negative, but are not checked against the vocabulary.
  std::vector<int32_t> suppress_tokens, begin_suppress_tokens;

  // The file's keys that would change an answer in transformers, and that nibble does not apply.
  std::vector<std::string> ignored_keys;
};

// Reads the checkpoint's generation defaults, and the EOS tokens of its config.
absl::StatusOr<GenerationConfig> LoadGenerationConfig(const Checkpoint& checkpoint);
// An adapter's generation_config.json adds to its base's EOS and suppressed tokens, and replaces
// the rest.
absl::StatusOr<GenerationConfig> LoadGenerationConfig(const Checkpoint& adapter,
                                                      const GenerationConfig& base);

}  // namespace nibble
