// Limits a model's reasoning, with token masks that make it write the closing marker.
#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "server/generation/served_model.h"
#include "server/grammar/constraint.h"
#include "server/parse/answer_form.h"

namespace nibble {

struct ReasoningBudget {
  // After this text in a header, this token can only lead to reasoning.
  struct Opener {
    std::string_view after;
    TokenId token = 0;
  };

  int tokens = 0;  // Between the markers, over all the reasoning of an answer.
  const ServedModel* model = nullptr;
  ReasoningSyntax syntax;
  bool starts_open = false;      // The prompt has opened the reasoning.
  std::vector<TokenId> closing;  // These spell the closing marker.
  // The rest is for dialects with headers.
  const MessageSyntax* messages = nullptr;
  bool starts_in_header = false;
  bool has_tools = false;
  std::vector<Opener> openers = {};
};

// Returns nothing if the answer to `prompt` has no reasoning to limit.
absl::StatusOr<std::optional<ReasoningBudget>> PlanReasoningBudget(int tokens,
                                                                   const AnswerForm& form,
                                                                   std::string_view prompt,
                                                                   const ServedModel& model);

// Allows what `format` does, or any token if that is null, as long as the budget lasts.
std::shared_ptr<const Constraint> WithReasoningBudget(std::shared_ptr<const Constraint> format,
                                                      ReasoningBudget budget);

}  // namespace nibble
