#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>

#include "server/grammar/budget.h"
#include "server/grammar/text/dfa.h"

namespace nibble::grammar {

// The value of a maximum length or count that is not limited.
inline constexpr int kUnlimited = std::numeric_limits<int32_t>::max();
// Counts of values stop at this one, which is more than any answer can list.
inline constexpr int64_t kMany = 1 << 20;

// The texts that must not be written, such as the keys that an object already has. It views those
// of a sorted list that begin with the `offset` bytes written so far.
struct Excluded {
  std::span<const std::string> texts;
  size_t offset = 0;

  Excluded After(std::string_view bytes) const;
  // Whether the text so far is itself excluded.
  bool HasWhole() const { return !texts.empty() && texts[0].size() == offset; }
};

// The texts that an automaton accepts and whose number of characters is within bounds.
struct TextSet {
  // Where an automaton could run out before the minimum length, it takes that bound over. After
  // that, a state's distance alone tells whether a text can be finished.
  static TextSet Of(DfaPtr dfa, int min_length, int max_length, Budget& budget);

  bool empty() const {
    return dfa->empty() || dfa->distance(0) > max_length || min_length > max_length;
  }
  bool Contains(std::string_view text) const;
  // The number of texts, up to kMany.
  int64_t Count(Budget& budget) const;

  // These ask about the text of `length` characters that led to `state`: whether it may end there,
  // whether it can be finished, and whether it can be finished with a character of `range` next.
  bool CanEnd(int32_t state, int length, const Excluded& excluded) const {
    return dfa->accepts(state) && length >= min_length && length <= max_length &&
           !excluded.HasWhole();
  }
  bool CanFinish(int32_t state, int length, const Excluded& excluded) const;
  bool CanFinishWith(CharRange range, int32_t state, int length, const Excluded& excluded) const;

  DfaPtr dfa = Dfa::AnyText();
  int min_length = 0;
  int max_length = kUnlimited;
};

}  // namespace nibble::grammar
