#pragma once

#include <cstddef>
#include <deque>
#include <span>
#include <vector>

#include "backend/step.h"
#include "server/text/marked_text.h"

namespace nibble {

// Picks the scores of the tokens that an answer's text is made of, and leaves out those of its
// reasoning, calls, markers and stop strings. A token counts if any of its bytes is in the text.
//
// The "input" is the bytes of all tokens joined, as the answer's parser sees them.
class TextScores {
 public:
  // The next token that has text, as a special token has not.
  void AddToken(const ScoredToken& token) { unplaced_.push_back(token); }
  // The input has grown by the bytes of the tokens that were added since it last did. Several
  // tokens share the bytes of a character that they spell together.
  void AddInput(size_t bytes);
  // These ranges of the input are the next bytes of the text, unless a stop string cuts them off.
  void AddText(std::span<const ByteRange> sources);
  // The next `bytes` of the text are sent. Returns the scores of the tokens that they begin.
  std::vector<ScoredToken> Release(size_t bytes);

 private:
  struct Entry {
    ScoredToken token;
    ByteRange source;
  };

  std::vector<ScoredToken> unplaced_;  // They have not added to the input yet.
  std::deque<Entry> placed_;
  std::deque<ByteRange> unreleased_;
  size_t input_bytes_ = 0;
};

}  // namespace nibble
