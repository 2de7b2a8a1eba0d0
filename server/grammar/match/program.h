#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "base/status.h"
#include "server/grammar/budget.h"
#include "server/grammar/grammar.h"
#include "server/grammar/match/frames.h"
#include "server/grammar/match/vocabulary.h"

namespace nibble::grammar {

// A compiled Grammar: a nondeterministic automaton whose states each read a literal, a text or a
// value. It never changes.
struct Program {
  static constexpr int kEnd = 0;

  // A part with no literal, texts or value reads nothing, and only leads on.
  struct Part {
    std::string literal = {};
    const TextSet* texts = nullptr;
    Spelling spelling = Spelling::kBare;
    const ValueRule* value = nullptr;
    std::vector<int> next = {};
    Call call = {};  // The threads that read this part return to this.
  };

  std::vector<Part> parts;
  int start = kEnd;
  // These own what the parts point to.
  std::deque<TextSet> texts;
  std::vector<std::unique_ptr<const SchemaRules>> schemas;
  size_t bytes = 0;
};

// INVALID_ARGUMENT names what is malformed, not supported or over a limit. Other codes are the
// budget's. If `is_last_try`, a lenient schema that runs out of budget gives way like a refused
// one.
absl::StatusOr<std::shared_ptr<const Program>> CompileProgram(const Grammar& grammar,
                                                              const Vocabulary& vocabulary,
                                                              Budget& budget, bool is_last_try);

}  // namespace nibble::grammar
