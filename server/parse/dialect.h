// How each family of models writes reasoning and tool calls: see docs/chat.md.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace nibble {

class CallReader;
class CallWriter;
struct CallRules;
struct Grammar;
struct MessageSyntax;

// A marker is a spelling. The model may write it as one special or added token, or as plain ones.

struct ReasoningSyntax {
  std::string_view open;   // Empty if the model does not reason.
  std::string_view label;  // A word that follows `open`, and is no part of the reasoning.
  std::string_view close;
  std::string_view gap;  // The line breaks that the model is trained to write after `close`.
  bool recurs = false;   // Whether reasoning may also come after some text.
};

// What a dialect's templates need beyond the usual, and do not say with an error.
struct TemplateQuirks {
  enum class TextBeforeCalls { kShown, kAsReasoning, kDropped };

  std::string_view effort_variable = "reasoning_effort";
  // The levels that the models know, if the template prints any level that it is given.
  std::array<std::string_view, 4> efforts;
  bool needs_whole_tools = false;    // A tool must have a description and parameters.
  bool needs_text_defaults = false;  // The default of an `enum` or `oneOf` must be a string.
  bool shows_only_first_system = false;
  bool shows_only_first_call = false;  // Of each message.
  TextBeforeCalls text_before_calls = TextBeforeCalls::kShown;
  // An earlier answer must not hold these texts. Each ends with a marker.
  std::array<std::string_view, 2> refused_quotes;
};

// One syntax of answers, with the parser that reads its calls and the grammar that writes them.
struct ChatDialect {
  std::string_view name;  // What --chat-dialect calls it.
  // A chat template is of this dialect if its source holds both texts.
  std::array<std::string_view, 2> evidence;
  ReasoningSyntax reasoning;
  // If this is set, an answer is a series of messages, whose headers open reasoning and calls.
  const MessageSyntax* messages = nullptr;

  std::string_view open;        // The marker before a call.
  std::string_view other_open;  // A second spelling of `open`.
  std::string_view close;       // The marker after a call. If empty, a call ends with its JSON.
  // The first tag inside the markers, which begins a call even where `open` was left out.
  std::string_view inner_open;
  // An answer that starts with one of these may be a call without its opening marker.
  std::array<std::string_view, 3> unmarked_starts;
  // Whether calls without a marker are the rule. In other dialects they are a slip.
  bool markers_are_optional = false;
  // Tokens that end the model's turn, whether or not the checkpoint lists them as EOS.
  std::array<std::string_view, 2> ends_of_turn;
  TemplateQuirks quirks;

  // Makes the reader of a call whose first byte after the marker and white space is `first`.
  std::unique_ptr<CallReader> (*new_reader)(char first, CallWriter& writer) = nullptr;
  // The grammar of one opening marker and the calls that belong to it.
  Grammar (*call_grammar)(const ChatDialect& dialect, const CallRules& rules) = nullptr;
};

std::vector<std::string> DialectNames();

// The dialect called `name`, which is one of DialectNames. If `name` is empty, it is the dialect in
// which the template writes earlier answers. The template's reasoning markers win in both cases,
// unless the dialect has headers.
ChatDialect ChooseDialect(std::string_view template_source, std::string_view name = "");

// Whether a prompt ends inside reasoning, or just after it.
bool OpensReasoning(std::string_view prompt, const ReasoningSyntax& syntax);
bool ClosesReasoning(std::string_view prompt, const ReasoningSyntax& syntax);

}  // namespace nibble
