// Parses the regular expressions of ECMA-262, which JSON Schema uses.
#pragma once

#include <string_view>
#include <vector>

#include "base/status.h"
#include "server/grammar/budget.h"
#include "server/grammar/text/char_set.h"

namespace nibble::grammar {

struct RegexNode {
  enum Kind {
    kCharacter,  // One character of `characters`.
    kSequence,
    kAlternation,
    kRepetition,  // parts[0], from `least` to `most` times. A negative `most` is no limit.
    kStart,       // ^
    kBoundary,    // \b, or \B if `negated`.
    kLookahead,   // (?=parts[0]), or (?!parts[0]) if `negated`. $ is "no character follows".
  };

  Kind kind = kSequence;
  CharSet characters = {};
  std::vector<RegexNode> parts = {};
  int least = 0, most = 0;
  bool negated = false;
};

// An error's message is a predicate, such as "has a backreference at byte 4, ...".
absl::StatusOr<RegexNode> ParseRegex(std::string_view pattern, Budget& budget);

}  // namespace nibble::grammar
