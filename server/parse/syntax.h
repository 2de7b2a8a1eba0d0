// How each family marks reasoning and tool calls in its answers.
#pragma once

#include <string_view>

namespace nibble {

// A marker may be one special token, one added token or several plain ones. Its first character
// does not occur in it again.

struct ReasoningSyntax {
  std::string_view open;   // Empty if the model does not reason.
  std::string_view label;  // A word that follows `open`, and is no part of the reasoning.
  std::string_view close;
};

struct CallSyntax {
  std::string_view open;
  std::string_view close;  // If empty, a call ends with its JSON.
  std::string_view bare;   // An answer that starts with one of these bytes may be a call too.
  std::string_view token;  // A special token that stands for `open`.
};

inline constexpr CallSyntax kBareCalls{.bare = "{["};

struct AnswerSyntax {
  ReasoningSyntax reasoning;
  CallSyntax calls = kBareCalls;
};

// A model answers as its chat template writes earlier answers, so the source has the markers.
AnswerSyntax SyntaxOf(std::string_view template_source);

// Whether a prompt ends inside reasoning, or just after it.
bool OpensReasoning(std::string_view prompt, const ReasoningSyntax& syntax);
bool ClosesReasoning(std::string_view prompt, const ReasoningSyntax& syntax);

}  // namespace nibble
