// What the stages of tokenizer.json (normalizer, pre_tokenizer, post_processor, decoder) share.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json_file.h"

namespace nibble {

struct StageStep {
  // The error for a step that the stage does not know. `supported` lists the types that it does.
  absl::Status Unsupported(const char* supported) const;

  std::string type;
  JsonNode node;
};

// A stage's steps in order: none if it is absent, and those under `list_key` if it is a Sequence.
absl::StatusOr<std::vector<StageStep>> ReadSteps(const JsonNode& stage, std::string_view list_key);

// A Replace step, of a normalizer or a decoder.
struct Replacement {
  static absl::StatusOr<Replacement> Read(const JsonNode& step);
  std::string Apply(std::string_view text) const;

  std::string from;  // Not empty.
  std::string to;
};

// A Metaspace step, of a pre-tokenizer or a decoder.
struct Metaspace {
  // Which pieces of text get a leading marker: all, the one that starts the prompt, or none.
  enum class Prepend { kAlways, kFirst, kNever };

  static absl::StatusOr<Metaspace> Read(const JsonNode& step);

  std::string marker;  // Stands for a space. Not empty.
  Prepend prepend = Prepend::kAlways;
  bool split = true;  // Whether each marker starts a word.
};

}  // namespace nibble
