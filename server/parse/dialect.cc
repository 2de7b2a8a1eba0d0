#include "server/parse/dialect.h"

#include <algorithm>

#include "base/check.h"
#include "server/parse/atem.h"
#include "server/parse/call_grammar.h"
#include "server/parse/call_reader.h"
#include "server/parse/json_text.h"
#include "server/parse/messages.h"

namespace nibble {
namespace {

constexpr ReasoningSyntax kGemmaThought{
    .open = "<|channel>", .label = "thought", .close = "<channel|>", .recurs = true};
constexpr ReasoningSyntax kMistralThink{.open = "[THINK]", .close = "[/THINK]"};
constexpr ReasoningSyntax kThink{.open = "<think>", .close = "</think>", .gap = "\n\n"};
constexpr ReasoningSyntax kReasoning[] = {kGemmaThought, kMistralThink, kThink};

constexpr MessageSyntax kHarmony{.channel = "<|channel|>",
                                 .type = "<|constrain|>",
                                 .reasoning_channel = "analysis",
                                 .text_header = "<|channel|>commentary",
                                 .tool_prefix = "functions.",
                                 .speakers = {"assistant", "user"},
                                 .call_ends_answer = true,
                                 .aside_header = TextHeaderGrammar,
                                 .final_header = HarmonyFinalHeaderGrammar};
constexpr MessageSyntax kMuse{.reasoning_recipient = "self",
                              .text_header = " to=user",
                              .speakers = {"self", "user"},
                              .aside_header = MuseTextHeaderGrammar,
                              .final_header = MuseTextHeaderGrammar};

// Each generation of a family at times writes the notation of another, so these take both.

std::unique_ptr<CallReader> ReadJson(char, CallWriter& writer) { return NewJsonReader(writer); }

std::unique_ptr<CallReader> ReadQwen(char first, CallWriter& writer) {
  return first == '<' || first == 'f' ? NewXmlReader(writer) : NewJsonReader(writer);
}

std::unique_ptr<CallReader> ReadMistral(char first, CallWriter& writer) {
  return first == '[' || first == '{' ? NewJsonReader(writer) : NewMistralReader(writer);
}

std::unique_ptr<CallReader> ReadGemma(char first, CallWriter& writer) {
  return first == '{' ? NewJsonReader(writer) : NewGemmaReader(writer);
}

std::unique_ptr<CallReader> ReadHarmony(char, CallWriter& writer) {
  return NewHarmonyReader(writer);
}

std::unique_ptr<CallReader> ReadAtem(char, CallWriter& writer) { return NewAtemReader(writer); }

// A template gets the first dialect whose evidence it holds. The last needs none.
constexpr ChatDialect kDialects[] = {
    {.name = "harmony",
     .evidence = {kHarmony.channel, kMessageBody},
     .reasoning = {.open = "<|channel|>analysis<|message|>", .close = "<|end|>"},
     .messages = &kHarmony,
     .close = "<|call|>",
     .ends_of_turn = {"<|call|>", "<|return|>"},
     .quirks = {.efforts = {"low", "medium", "high"},
                .needs_whole_tools = true,
                .needs_text_defaults = true,
                .shows_only_first_system = true,
                .shows_only_first_call = true,
                .text_before_calls = TemplateQuirks::TextBeforeCalls::kAsReasoning,
                .refused_quotes = {"<|channel|>analysis<|message|>",
                                   "<|channel|>final<|message|>"}},
     .new_reader = ReadHarmony,
     .call_grammar = HarmonyCallGrammar},
    {.name = "muse",
     .evidence = {atem::kCalls, "<|eom|>"},
     .reasoning = {.open = " to=self<|message|>", .close = "<|eom|>"},
     .messages = &kMuse,
     .close = atem::kCloseCalls,
     .ends_of_turn = {"<|eot|>"},
     .quirks = {.effort_variable = "reasoning_strength",
                .efforts = {"low", "medium", "high", "xhigh"},
                .needs_whole_tools = true,
                .text_before_calls = TemplateQuirks::TextBeforeCalls::kDropped},
     .new_reader = ReadAtem,
     .call_grammar = MuseCallGrammar},
    {.name = "gemma4",
     .evidence = {"<|tool_call>"},
     .reasoning = kGemmaThought,
     .open = "<|tool_call>",
     .close = "<tool_call|>",
     .unmarked_starts = {"call:"},
     .ends_of_turn = {"<|tool_response>"},
     .new_reader = ReadGemma,
     .call_grammar = GemmaCallGrammar},
    {.name = "qwen-xml",
     .evidence = {"<tool_call>", "<function="},
     .reasoning = kThink,
     .open = "<tool_call>",
     .close = "</tool_call>",
     .inner_open = "<function=",
     .unmarked_starts = {"{"},
     .new_reader = ReadQwen,
     .call_grammar = XmlCallGrammar},
    {.name = "hermes",
     .evidence = {"<tool_call>"},
     .reasoning = kThink,
     .open = "<tool_call>",
     .close = "</tool_call>",
     .unmarked_starts = {"{"},
     .new_reader = ReadQwen,
     .call_grammar = HermesCallGrammar},
    {.name = "mistral-args",
     .evidence = {"[TOOL_CALLS]", "[ARGS]"},
     .reasoning = kMistralThink,
     .open = "[TOOL_CALLS]",
     .new_reader = ReadMistral,
     .call_grammar = MistralArgsCallGrammar},
    {.name = "mistral",
     .evidence = {"[TOOL_CALLS]"},
     .reasoning = kMistralThink,
     .open = "[TOOL_CALLS]",
     .new_reader = ReadMistral,
     .call_grammar = JsonArrayCallGrammar},
    {.name = "granite",
     .evidence = {"<|tool_call|>"},
     .open = "<|tool_call|>",
     .other_open = "<tool_call>",  // The smaller models write this.
     .new_reader = ReadJson,
     .call_grammar = JsonArrayCallGrammar},
    {.name = "llama3",
     .evidence = {"ipython"},
     .open = "<|python_tag|>",
     .unmarked_starts = {"{"},
     .markers_are_optional = true,
     .new_reader = ReadJson,
     .call_grammar = LlamaCallGrammar},
    {.name = "json",
     .open = "<tool_call>",
     .close = "</tool_call>",
     .unmarked_starts = {"{", "[", "```"},
     .markers_are_optional = true,
     .new_reader = ReadJson,
     .call_grammar = PlainJsonCallGrammar},
};

}  // namespace

std::vector<std::string> DialectNames() {
  std::vector<std::string> names;
  for (const ChatDialect& dialect : kDialects) names.emplace_back(dialect.name);
  return names;
}

ChatDialect ChooseDialect(std::string_view template_source, std::string_view name) {
  const auto has = [&](std::string_view text) {
    return template_source.find(text) != std::string_view::npos;
  };
  const auto* found = std::ranges::find_if(kDialects, [&](const ChatDialect& known) {
    return name.empty() ? std::ranges::all_of(known.evidence, has) : known.name == name;
  });
  NIBBLE_CHECK(found != std::end(kDialects));
  if (found->messages != nullptr) return *found;
  ChatDialect dialect = *found;
  const auto* reasoning = std::ranges::find_if(kReasoning, [&](const ReasoningSyntax& known) {
    return has(known.open) || has(known.close);
  });
  if (reasoning != std::end(kReasoning)) {
    dialect.reasoning = *reasoning;
  } else if (name.empty()) {
    dialect.reasoning = {};
  }
  return dialect;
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
