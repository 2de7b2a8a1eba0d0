// The grammars that write calls in each dialect's own syntax. Whatever they allow, the dialect's
// reader reads as the same calls, or as text where there are several readings.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "server/grammar/grammar.h"
#include "server/parse/answer_form.h"

namespace nibble {

// The calls that a grammar allows. A held tool's arguments fit its schema, and others' are free.
struct CallRules {
  const Tools& tools;
  bool takes_unlisted = false;
  bool several = false;
  AnswerForm::Kind kind = AnswerForm::Kind::kFree;
};

// These are the values of ChatDialect::call_grammar.
Grammar HermesCallGrammar(const ChatDialect& dialect, const CallRules& rules);
Grammar JsonArrayCallGrammar(const ChatDialect& dialect, const CallRules& rules);
Grammar LlamaCallGrammar(const ChatDialect& dialect, const CallRules& rules);
Grammar PlainJsonCallGrammar(const ChatDialect& dialect, const CallRules& rules);
Grammar MistralArgsCallGrammar(const ChatDialect& dialect, const CallRules& rules);
Grammar XmlCallGrammar(const ChatDialect& dialect, const CallRules& rules);
Grammar GemmaCallGrammar(const ChatDialect& dialect, const CallRules& rules);
Grammar HarmonyCallGrammar(const ChatDialect& dialect, const CallRules& rules);
Grammar MuseCallGrammar(const ChatDialect& dialect, const CallRules& rules);

// These are the values of MessageSyntax's grammars.
Grammar TextHeaderGrammar(const MessageSyntax& syntax);
Grammar HarmonyFinalHeaderGrammar(const MessageSyntax& syntax);
Grammar MuseTextHeaderGrammar(const MessageSyntax& syntax);

// One or more calls of the form's tools, and nothing else.
Grammar OnlyCalls(const AnswerForm& form);
// Free text, in which each call that the model opens keeps to the form.
Grammar TextWithCalls(const AnswerForm& form);

// A whole answer to `chat` in a dialect with headers. A `format` holds only the final text.
Grammar AnswerInMessages(const AnswerForm& form, const Conversation& chat,
                         const std::optional<OutputFormat>& format);

// The spellings of "name": NAME. Where calls have no marker, these open a strict tool's call.
std::array<std::string, 2> NameMembers(const std::string& name);

}  // namespace nibble
