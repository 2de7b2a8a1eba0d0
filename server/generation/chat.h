// Plans an answer: what its grammar allows, and what its parser looks for.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "server/grammar/grammar.h"
#include "server/grammar/output_format.h"
#include "server/parse/answer_form.h"
#include "server/parse/conversation.h"

namespace nibble {

struct ToolChoice {
  enum class Mode {
    kAuto,      // The model decides.
    kNone,      // The template sees the tools, but the answer has no calls.
    kRequired,  // The answer is calls.
    kNamed,     // The answer is one call.
  };

  Mode mode = Mode::kAuto;
  // The only tools that may be called, or empty for any. kNamed has exactly one.
  std::vector<std::string> names;
};

// What the caller wants of an answer.
struct AnswerDemands {
  ToolChoice tool_choice;
  bool parallel_tool_calls = true;
  std::optional<OutputFormat> format;
};

// How to get that answer.
struct AnswerPlan {
  AnswerForm form;
  std::optional<Grammar> grammar;
  std::vector<std::string_view> banned_markers;  // Their tokens must not be sampled.
};

// For a plain prompt, whose answer is all text.
AnswerPlan PlanAnswer(const AnswerDemands& demands);
// `prompt` is what the template made of the conversation.
absl::StatusOr<AnswerPlan> PlanAnswer(const AnswerDemands& demands,
                                      const Conversation& conversation, const ChatDialect& dialect,
                                      std::string_view prompt);

}  // namespace nibble
