#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"

namespace nibble {

class Checkpoint;

// How a checkpoint's authors want it to generate.
struct GenerationConfig {
  // The union of generation_config.json's and config.json's, sorted. The tokenizer may name one
  // more. They are not negative, but are not checked against the vocabulary.
  std::vector<int32_t> eos_tokens;

  // Defaults for what a request leaves unset; empty where the checkpoint has none.
  std::optional<float> temperature;                          // At least 0; 0 if do_sample is false.
  std::optional<int> top_k;                                  // At least 0, which is no limit.
  std::optional<float> top_p;                                // Above 0, at most 1.
  std::optional<float> min_p;                                // From 0 to 1.
  std::optional<float> repetition_penalty;                   // Above 0.
  std::optional<float> presence_penalty, frequency_penalty;  // From -2 to 2.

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
