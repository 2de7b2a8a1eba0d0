#pragma once

#include <string_view>

#include "base/status.h"
#include "server/grammar/budget.h"
#include "server/grammar/text/dfa.h"

namespace nibble::grammar {

enum class Anchoring {
  kWhole,     // The pattern must match all of a text.
  kAnywhere,  // The pattern must match some part of a text, as JSON Schema's `pattern` does.
};

// The automaton of an ECMA-262 regular expression. An error's message is a predicate, to which the
// caller adds the subject.
absl::StatusOr<DfaPtr> CompileRegex(std::string_view pattern, Anchoring anchoring, Budget& budget);

// The same for a whole match of a pattern that is part of this program, and so cannot fail.
DfaPtr BuiltInRegex(std::string_view pattern);

}  // namespace nibble::grammar
