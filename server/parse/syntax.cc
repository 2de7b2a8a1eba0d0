#include "server/parse/syntax.h"

#include <algorithm>
#include <utility>

#include "server/parse/json_text.h"

namespace nibble {
namespace {

constexpr ReasoningSyntax kReasoning[] = {
    {"<|channel>", "thought", "<channel|>"},  // Gemma 4
    {"[THINK]", "", "[/THINK]"},              // Mistral
    {"<think>", "", "</think>"},
};

// Each with the text that gives it away.
constexpr std::pair<std::string_view, CallSyntax> kCalls[] = {
    {"<|tool_call>", {"<|tool_call>", "<tool_call|>"}},  // Gemma 4
    {"<tool_call>", {"<tool_call>", "</tool_call>"}},    // Qwen, in JSON or XML
    {"[TOOL_CALLS]", {"[TOOL_CALLS]"}},                  // Mistral
    // Granite 3, whose smaller models spell it out.
    {"<|tool_call|>", {.open = "<tool_call>", .token = "<|tool_call|>"}},
    {"ipython", {"<|python_tag|>", "", "{"}},  // Llama 3
};

}  // namespace

AnswerSyntax SyntaxOf(std::string_view template_source) {
  const auto has = [&](std::string_view text) {
    return template_source.find(text) != std::string_view::npos;
  };
  AnswerSyntax syntax;
  const auto* reasoning = std::ranges::find_if(kReasoning, [&](const ReasoningSyntax& known) {
    return has(known.open) || has(known.close);
  });
  if (reasoning != std::end(kReasoning)) syntax.reasoning = *reasoning;
  const auto* calls = std::ranges::find_if(kCalls, [&](auto& known) { return has(known.first); });
  if (calls != std::end(kCalls)) syntax.calls = calls->second;
  return syntax;
}

bool OpensReasoning(std::string_view prompt, const ReasoningSyntax& syntax) {
  std::string_view text = Trimmed(prompt);
  if (text.ends_with(syntax.label)) text.remove_suffix(syntax.label.size());
  return !syntax.open.empty() && text.ends_with(syntax.open);
}

bool ClosesReasoning(std::string_view prompt, const ReasoningSyntax& syntax) {
  return !syntax.close.empty() && Trimmed(prompt).ends_with(syntax.close);
}

}  // namespace nibble
