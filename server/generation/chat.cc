#include "server/generation/chat.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "server/generation/random.h"
#include "server/log/log.h"
#include "server/parse/call_grammar.h"
#include "server/parse/messages.h"

namespace nibble {
namespace {

using G = Grammar;
using Kind = AnswerForm::Kind;
using Mode = ToolChoice::Mode;

constexpr int kMaxGapBytes = 2;

// Keeps the tools that may be called, and marks those whose calls a grammar holds to their schemas.
absl::Status ChooseTools(const ToolChoice& choice, AnswerForm& form) {
  if (choice.mode == Mode::kNone) {
    form.tools.clear();
    return absl::OkStatus();
  }
  const bool forced = choice.mode != Mode::kAuto;
  if (forced && form.tools.empty()) {
    return Invalid("tool_choice demands a call, but there are no tools");
  }
  if (!choice.names.empty()) {
    Tools allowed;
    for (const std::string& name : choice.names) {
      allowed.insert(form.tools.extract(name));
      if (allowed.contains(name)) continue;
      return Invalid("tool_choice names ", Quoted(name), ", which is not among the tools");
    }
    form.tools = std::move(allowed);
    form.takes_unlisted = false;
  }
  for (auto& [name, tool] : form.tools) tool.held = tool.strict || forced;
  return absl::OkStatus();
}

// It errs towards true: any escape or negated class that could match a line break counts.
bool MayStartWithLineBreak(const OutputFormat& format) {
  if (const auto* list = std::get_if<ChoiceFormat>(&format)) {
    return std::ranges::any_of(list->choices, [](auto& text) { return text.starts_with('\n'); });
  }
  const auto* regex = std::get_if<RegexFormat>(&format);
  if (regex == nullptr) return false;
  const auto may_break = [](char first, char second) {
    if (first == '\\') return absl::ascii_isalnum(second) && second != 'd' && second != 'w';
    return first == '[' && second == '^';
  };
  return std::ranges::adjacent_find(regex->pattern, may_break) != regex->pattern.end() ||
         std::ranges::any_of(regex->pattern, absl::ascii_iscntrl);
}

// The reasoning that may or must come first, up to its closing marker.
G Thought(const AnswerForm& form) {
  const ReasoningSyntax& syntax = form.dialect.reasoning;
  const std::string close(syntax.close);
  return G::Sequence{{G::Literal{std::string(form.in_reasoning ? "" : syntax.open)},
                      G::FreeText{{close}}, G::Literal{close}}};
}

// Free text needs no reasoning before it, but a call that is only thought about is not held.
G FreeAnswer(const AnswerForm& form) {
  if (form.dialect.reasoning.open.empty()) return TextWithCalls(form);
  return G::Sequence{{G::Optional(Thought(form)), TextWithCalls(form)}};
}

// The reasoning, and then a value or calls. It sets the gap between them in `form`.
G FixedAnswer(const std::optional<OutputFormat>& format, AnswerForm& form) {
  const bool has_value = form.kind == Kind::kValue;
  G::AnyOf body;
  if (has_value) body.options.push_back(G::Of(*format));
  if (!form.tools.empty()) body.options.push_back(OnlyCalls(form));
  const ReasoningSyntax& syntax = form.dialect.reasoning;
  if (syntax.open.empty()) return body;

  // A gap of any length could not be told from the value's own line breaks.
  const bool exact = has_value && MayStartWithLineBreak(*format);
  form.gap_bytes = exact ? static_cast<int>(syntax.gap.size()) : kMaxGapBytes;
  const G gap = G::Repeat{{G::Literal{"\n"}}, exact ? form.gap_bytes : 0, form.gap_bytes};
  const G thought = G::Sequence{{Thought(form), gap}};
  return G::Sequence{{form.in_reasoning ? thought : G::Optional(thought), std::move(body)}};
}

}  // namespace

AnswerPlan PlanAnswer(const AnswerDemands& demands) {
  if (!demands.format) return {};
  return {.grammar = G::Of(*demands.format)};
}

absl::StatusOr<AnswerPlan> PlanAnswer(const AnswerDemands& demands,
                                      const Conversation& conversation, const ChatDialect& dialect,
                                      std::string_view prompt) {
  const Mode mode = demands.tool_choice.mode;
  AnswerPlan plan{.form = {.dialect = dialect,
                           .in_reasoning = OpensReasoning(prompt, dialect.reasoning),
                           .one_call = !demands.parallel_tool_calls || mode == Mode::kNamed,
                           .new_call_id = NewCallId}};
  AnswerForm& form = plan.form;
  const bool has_headers = dialect.messages != nullptr;
  if (has_headers) {
    // The prompt cannot tell, since a caller's text may spell a header.
    form.in_reasoning =
        dialect.quirks.text_before_calls == TemplateQuirks::TextBeforeCalls::kAsReasoning &&
        conversation.continue_final_message && !conversation.messages.back().tool_calls.empty();
    form.in_text = conversation.continue_final_message && !form.in_reasoning;
  }
  ASSIGN_OR_RETURN(form.tools, ReadTools(conversation.tools));
  ASSIGN_OR_RETURN(Tools deferred, ReadTools(conversation.deferred_tools));
  form.tools.merge(deferred);
  if (has_headers) RETURN_IF_ERROR(CheckRecipients(*dialect.messages, form.tools));
  const bool has_tools = !form.tools.empty();
  RETURN_IF_ERROR(ChooseTools(demands.tool_choice, form));

  // A forced call wins over a format, which is for an answer in words.
  if (mode == Mode::kRequired || mode == Mode::kNamed) {
    form.kind = Kind::kCalls;
  } else if (demands.format) {
    form.kind = Kind::kValue;
  }

  if (form.kind == Kind::kFree) {
    // In a header a call begins with ordinary tokens, so only a grammar can rule it out.
    const bool bars_calls = has_headers && mode == Mode::kNone && has_tools;
    if (mode == Mode::kNone && !has_headers) {
      form.hides_markers = true;
      plan.banned_markers = {dialect.open, dialect.other_open, dialect.close};
    }
    const auto is_held = [](const auto& entry) { return entry.second.held; };
    if (bars_calls || !form.takes_unlisted || std::ranges::any_of(form.tools, is_held)) {
      plan.grammar = has_headers ? AnswerInMessages(form, conversation, {}) : FreeAnswer(form);
    }
    return plan;
  }

  if (conversation.continue_final_message) {
    return Invalid("continue_final_message cannot go with an output format or a forced tool call, ",
                   "which start a value of their own");
  }
  if (has_headers) {
    plan.grammar = AnswerInMessages(form, conversation, demands.format);
    return plan;
  }
  if (ClosesReasoning(prompt, dialect.reasoning)) form.dialect.reasoning = {};
  plan.grammar = FixedAnswer(demands.format, form);
  return plan;
}

}  // namespace nibble
