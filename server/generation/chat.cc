#include "server/generation/chat.h"

#include <algorithm>
#include <utility>

#include "server/log/log.h"

namespace nibble {
namespace {

using Mode = ToolChoice::Mode;

absl::StatusOr<ToolCallFormat> ForceCall(const AnswerDemands& demands, const Tools& tools) {
  const ToolChoice& choice = demands.tool_choice;
  if (tools.empty()) return Invalid("tool_choice demands a call, but there are no tools");
  const bool several = choice.mode == Mode::kRequired && demands.parallel_tool_calls;
  ToolCallFormat format{.alone = !several, .several = several};
  for (const auto& [name, tool] : tools) {
    if (choice.mode == Mode::kRequired || name == choice.name) {
      format.tools.push_back({name, tool.parameters});
    }
  }
  if (format.tools.empty()) {
    return Invalid("tool_choice names ", Quoted(choice.name), ", which is not among the tools");
  }
  return format;
}

// Calls that are sure to parse, since one that did not would be text without the format.
ToolCallFormat AnyCalls(const Tools& tools) {
  ToolCallFormat format{.alone = true, .several = true};
  for (const auto& [name, tool] : tools) format.tools.push_back({name, R"({"type": "object"})"});
  return format;
}

bool HasChoiceAfterLineBreak(const OutputFormat& format) {
  const auto* list = std::get_if<ChoiceFormat>(&format);
  const auto breaks = [](const std::string& choice) { return choice.starts_with('\n'); };
  return list != nullptr && std::ranges::any_of(list->choices, breaks);
}

}  // namespace

absl::StatusOr<AnswerPlan> PlanAnswer(AnswerDemands demands, const Conversation& conversation,
                                      std::string_view template_source, std::string_view prompt) {
  AnswerPlan plan{.format = std::move(demands.format)};
  AnswerForm& form = plan.form;
  form.syntax = SyntaxOf(template_source);
  ReasoningSyntax& reasoning = form.syntax.reasoning;
  form.in_reasoning = OpensReasoning(prompt, reasoning);
  ASSIGN_OR_RETURN(form.tools, ReadTools(conversation.tools));

  const Mode mode = demands.tool_choice.mode;
  if (mode == Mode::kNone) form.tools.clear();
  if (mode == Mode::kRequired || mode == Mode::kNamed) {
    // The format is for an answer in words, which this turn does not have.
    ASSIGN_OR_RETURN(plan.format, ForceCall(demands, form.tools));
    form.syntax.calls = kBareCalls;
  } else if (plan.format) {
    form.syntax.calls.bare = {};  // A value that looks like a call is a value still.
    const CallSyntax& calls = form.syntax.calls;
    if (!form.tools.empty() && !calls.open.empty()) {
      plan.preamble.escape = calls.token.empty() ? calls.open : calls.token;
      plan.escaped = AnyCalls(form.tools);
    }
  }
  if (!plan.format) return plan;

  if (conversation.continue_final_message) {
    return Invalid("continue_final_message cannot go with an output format or a forced tool call, ",
                   "which start a value of their own");
  }

  form.exact = true;
  if (ClosesReasoning(prompt, reasoning)) reasoning = {};
  if (!reasoning.close.empty() && HasChoiceAfterLineBreak(*plan.format)) {
    return Invalid("no choice may start with a line break, since this model's reasoning ends so");
  }
  if (!form.in_reasoning) plan.preamble.reasoning_start = reasoning.open;
  plan.preamble.reasoning_end = reasoning.close;
  return plan;
}

}  // namespace nibble
