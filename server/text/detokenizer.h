#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "server/text/tokenizer.h"

namespace nibble {

// Turns one sequence's generated tokens into text as they arrive. Every result is valid UTF-8.
//
// Joined, the results are what the tokens add to Tokenizer::Decode of the prompt. There is one
// exception. Decode, like the `tokenizers` library, replaces a whole run of <0xNN> tokens when any
// of it is invalid; here the characters before the invalid byte have been sent, and stay.
//
// Not thread-safe. The tokenizer must outlive it.
class Detokenizer {
 public:
  // The prompt decides whether the first word keeps its leading space. It is not retained.
  Detokenizer(const Tokenizer& tokenizer, std::span<const int32_t> prompt);

  // The text that this token completes, which may be none: an unfinished character waits for its
  // other bytes, and special tokens and ids without text are skipped. Invalid bytes become U+FFFD.
  std::string Push(int32_t id);

  // Call after the last token. An unfinished character becomes U+FFFD.
  std::string Flush();

 private:
  const Decoder* decoder_;
  bool at_start_;                  // Neither the prompt nor the output has had text yet.
  bool in_byte_run_ = false;       // The last token was a <0xNN>.
  bool byte_run_invalid_ = false;  // The rest of that run is replaced too.
  std::string unfinished_;         // The first bytes of a character.
};

}  // namespace nibble
