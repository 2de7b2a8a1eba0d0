#include "server/parse/call_grammar.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "server/parse/atem.h"
#include "server/parse/json_text.h"
#include "server/parse/messages.h"

namespace nibble {
namespace {

using G = Grammar;
using Kind = AnswerForm::Kind;

G Literal(std::string_view text) { return G::Literal{std::string(text)}; }

// In `pattern`, ~ stands for optional white space. It is bounded, so that no model can fill its
// answer with it.
G Spaced(std::string_view pattern) {
  return G::Regex{absl::StrReplaceAll(Text(pattern), {{"~", "[ \\t\\n]{0,12}"}})};
}

G OpeningMarker(const ChatDialect& dialect) {
  if (dialect.other_open.empty()) return Literal(dialect.open);
  return G::AnyOf{{Literal(dialect.open), Literal(dialect.other_open)}};
}

G HeldArguments(const Tool& tool, G::Notation notation) {
  return G::Value{.schema = tool.parameters,
                  .notation = notation,
                  .is_arguments = true,
                  .lenient = !tool.strict,
                  .label = absl::StrCat("tools[", tool.index, "].parameters")};
}

// How a notation joins a tool's name to its arguments.
struct CallShape {
  G::Notation notation = G::Notation::kJson;
  G between;  // What stands between the name and the arguments.
  G after;    // What follows the arguments.
  // Among free text, this ends the name of a tool that is not held, and the rest of its call is
  // left to that text. A list of calls has none, since its next call would escape the grammar.
  std::optional<G> before_free_text = {};
};

// A tool's name and all that follows it in its call.
G NamedCall(const CallShape& shape, const CallRules& rules) {
  const bool is_json = shape.notation == G::Notation::kJson;
  G::AnyOf calls, free_names;
  std::vector<std::string> listed;
  for (const auto& [name, tool] : rules.tools) {
    listed.push_back(name);
    std::string spelling = is_json ? "" : name;
    if (is_json) AppendJsonEscaped(name, spelling);
    if (tool.held) {
      calls.options.push_back(G::Sequence{
          {Literal(spelling), shape.between, HeldArguments(tool, shape.notation), shape.after}});
    } else {
      free_names.options.push_back(Literal(spelling));
    }
  }
  if (rules.takes_unlisted) free_names.options.push_back(G::Regex{kPlausibleToolName, listed});
  if (free_names.options.empty()) return calls;

  const bool is_left_free = rules.kind == Kind::kFree && shape.before_free_text;
  G::AnyOf endings;
  if (is_left_free) endings.options.push_back(*shape.before_free_text);
  // Unlike free text, a JSON string may spell the opening marker.
  if (is_json || !is_left_free) {
    endings.options.push_back(G::Sequence{
        {shape.between, G::Value{R"({"type": "object"})", shape.notation, true}, shape.after}});
  }
  calls.options.push_back(G::Sequence{{std::move(free_names), std::move(endings)}});
  return calls;
}

// The patterns are those of the arguments' key, and of the members after the arguments.
CallShape JsonShape(const std::string& key = "arguments", const std::string& after = "") {
  return {.between = Spaced(R"("~,~")" + key + R"("~:~)"), .after = Spaced(after + R"(~\})")};
}

// `before` is the pattern of the members before the name.
G JsonCall(const CallRules& rules, const CallShape& shape = JsonShape(),
           const std::string& before = "") {
  return G::Sequence{{Spaced(R"(\{~)" + before + R"("name"~:~")"), NamedCall(shape, rules)}};
}

// The last comma is optional rather than absent, so that each schema occurs once in the grammar.
G JsonList(G call, const CallRules& rules) {
  if (!rules.several) return call;
  return G::Repeat{{std::move(call), Spaced("(,~)?")}, 1};
}

// Free text in which "name": TOOL and then the arguments' key begin a held tool's arguments.
G TextWithUnmarkedCalls(const Tools& tools) {
  G::FreeText text;
  G::AnyOf calls, names;
  for (const auto& [name, tool] : tools) {
    if (!tool.held) continue;
    const auto [spaced, compact] = NameMembers(name);
    text.without.insert(text.without.end(), {spaced, compact});
    const G member = G::AnyOf{{Literal(spaced), Literal(compact)}};
    names.options.push_back(member);
    calls.options.push_back(
        G::Sequence{{member, Spaced(R"x(~,~"(arguments|parameters)"~:~)x"),
                     HeldArguments(tool, G::Notation::kJson), Spaced(R"(~\})")}});
  }
  if (calls.options.empty()) return text;
  // An object that ends after the name, or goes on with another key, is data.
  calls.options.push_back(
      G::Sequence{{std::move(names),
                   Spaced(R"x(~(\}|,~"(?!["']|(arguments|parameters|name)\W)[^"{}\n]*"))x")}});
  return G::Sequence{{text, G::Repeat{{std::move(calls), text}}}};
}

// Once an answer has begun in words, the parser opens no call before a marker. So those words are
// free, and `rest` applies from the marker on, or to an answer that begins in another way.
G WordsOr(G rest, const ChatDialect& dialect) {
  G::AnyOf markers;
  std::string pattern;
  for (const std::string_view marker : {dialect.open, dialect.reasoning.close}) {
    if (marker.empty()) continue;
    markers.options.push_back(Literal(marker));
    pattern += "(?![^]*";
    for (const char c : marker) pattern.append(absl::ascii_ispunct(c), '\\').push_back(c);
    pattern += ')';
  }
  const G words = G::Regex{pattern + R"(\s*[^\s{[<`][^]*)"};
  return G::AnyOf{{words, G::Sequence{{G::Optional(G::Sequence{{words, std::move(markers)}}),
                                       std::move(rest)}}}};
}

// What may follow the channel and the recipient in a header of Harmony.
G EndOfHeader(const MessageSyntax& syntax) {
  const G space = G::Optional(Literal(" "));
  const G marker = G::Sequence{{space, Literal(syntax.type), space}};
  const G type = G::Sequence{{G::AnyOf{{Literal(" "), marker}}, Literal("json")}};
  return G::Sequence{{G::Optional(type), Literal(kMessageBody)}};
}

// A body of free text holds no marker at which the parser would end it.
G FreeBody(const ChatDialect& dialect) {
  G::FreeText text;
  for (const std::string_view marker :
       {kMessageStart, kMessageBody, dialect.messages->channel, dialect.reasoning.close,
        dialect.ends_of_turn[0], dialect.ends_of_turn[1]}) {
    if (!marker.empty()) text.without.emplace_back(marker);
  }
  return text;
}

// The body of a message of Muse Glimmer's that has one call.
G AtemBody(G name, G arguments) {
  return G::Sequence{{Literal(atem::kCalls), Spaced("~"), Literal(atem::kInvoke), std::move(name),
                      Literal(atem::kEndOfName), Spaced("~"), std::move(arguments),
                      Literal(atem::kCloseInvoke), Spaced("~"), Literal(atem::kCloseCalls)}};
}

}  // namespace

Grammar HermesCallGrammar(const ChatDialect& dialect, const CallRules& rules) {
  G open = G::Sequence{{Literal(dialect.open), Spaced("~")}};
  G close = G::Sequence{{Spaced("~"), Literal(dialect.close)}};
  // A forced call needs no marker to be known as one, so a model that leaves them out is not
  // fought.
  if (rules.kind == Kind::kCalls) {
    open = G::Optional(std::move(open));
    close = G::Optional(std::move(close));
  }
  CallShape shape = JsonShape();
  shape.after = G::Sequence{{std::move(shape.after), std::move(close)}};
  shape.before_free_text = Literal("\"");
  G::AnyOf call{{JsonCall(rules, shape)}};
  // The parser takes arguments before the name only for a tool that is not held.
  const auto is_free = [](const auto& entry) { return !entry.second.held; };
  if (rules.kind == Kind::kFree && std::ranges::any_of(rules.tools, is_free)) {
    call.options.push_back(Spaced(R"x(\{~"(arguments|parameters)")x"));
  }
  return G::Sequence{{std::move(open), std::move(call)}};
}

Grammar JsonArrayCallGrammar(const ChatDialect& dialect, const CallRules& rules) {
  G call = JsonCall(rules, JsonShape("arguments", R"((,~"id"~:~"[A-Za-z0-9]{9}")?)"));
  return G::Sequence{{OpeningMarker(dialect), Spaced(R"(~\[~)"), JsonList(std::move(call), rules),
                      Spaced(R"(~\])")}};
}

Grammar LlamaCallGrammar(const ChatDialect& dialect, const CallRules& rules) {
  // Beside a format only the marker tells a call from a value.
  G open = rules.kind == Kind::kValue ? Literal(dialect.open) : G::Optional(Literal(dialect.open));
  return G::Sequence{
      {std::move(open),
       JsonCall(rules, JsonShape("(parameters|arguments)"), R"(("type"~:~"function"~,~)?)"),
       rules.several ? Spaced(";?") : Literal("")}};
}

Grammar PlainJsonCallGrammar(const ChatDialect& dialect, const CallRules& rules) {
  if (rules.kind == Kind::kValue) return HermesCallGrammar(dialect, rules);
  if (!rules.several) return JsonCall(rules);
  return G::Sequence{{Spaced(R"((\[~)?)"), JsonList(JsonCall(rules), rules), Spaced(R"((~\])?)")}};
}

Grammar MistralArgsCallGrammar(const ChatDialect& dialect, const CallRules& rules) {
  const G id = G::Sequence{{Literal("[CALL_ID]"), G::Regex{"[A-Za-z0-9]{9}"}}};
  const G between = G::Sequence{{G::Optional(id), Literal("[ARGS]")}};
  const CallShape shape{G::Notation::kJson, between, Literal(""), between};
  return G::Sequence{{Literal(dialect.open), NamedCall(shape, rules)}};
}

Grammar XmlCallGrammar(const ChatDialect& dialect, const CallRules& rules) {
  G open = G::Sequence{{Literal(dialect.open), Spaced("~")}};
  if (rules.kind == Kind::kFree) open = G::Optional(std::move(open));
  const CallShape shape{G::Notation::kXmlParameters, Spaced(">~"),
                        G::Sequence{{Literal("</function>"), Spaced("~"), Literal(dialect.close)}},
                        Literal(">")};
  return G::Sequence{{std::move(open), Literal(dialect.inner_open), NamedCall(shape, rules)}};
}

Grammar GemmaCallGrammar(const ChatDialect& dialect, const CallRules& rules) {
  const CallShape shape{G::Notation::kGemma, Literal(""), Literal(dialect.close), Spaced("[{(]")};
  return G::Sequence{{Literal(dialect.open), Literal("call:"), NamedCall(shape, rules)}};
}

// The recipient may stand before the channel or after it.
Grammar HarmonyCallGrammar(const ChatDialect& dialect, const CallRules& rules) {
  const MessageSyntax& syntax = *dialect.messages;
  const G reasoning = G::Sequence{{Literal(syntax.channel), Literal(syntax.reasoning_channel)}};
  const G channel = G::Optional(G::AnyOf{{Literal(syntax.text_header), reasoning}});
  const G between = G::Sequence{{channel, EndOfHeader(syntax)}};
  const CallShape shape{G::Notation::kJson, between, Literal(""),
                        G::Sequence{{between, FreeBody(dialect)}}};
  return G::Sequence{
      {channel, Literal(" to="), Literal(syntax.tool_prefix), NamedCall(shape, rules)}};
}

// A call names its tool twice: in the header, and in the body.
Grammar MuseCallGrammar(const ChatDialect& dialect, const CallRules& rules) {
  constexpr G::Notation kNotation = G::Notation::kAtemParameters;
  G::AnyOf calls, free_names;
  std::vector<std::string> taken(dialect.messages->speakers.begin(),
                                 dialect.messages->speakers.end());
  for (const auto& [name, tool] : rules.tools) {
    taken.push_back(name);
    if (tool.held) {
      calls.options.push_back(
          G::Sequence{{Literal(name), Literal(kMessageBody),
                       AtemBody(Literal(name), HeldArguments(tool, kNotation))}});
    } else {
      free_names.options.push_back(Literal(name));
    }
  }
  if (rules.takes_unlisted) free_names.options.push_back(G::Regex{kPlausibleToolName, taken});
  if (!free_names.options.empty()) {
    G body = rules.kind == Kind::kFree
                 ? FreeBody(dialect)
                 : AtemBody(free_names, G::Value{R"({"type": "object"})", kNotation});
    calls.options.push_back(
        G::Sequence{{std::move(free_names), Literal(kMessageBody), std::move(body)}});
  }
  return G::Sequence{{Literal(" to="), std::move(calls)}};
}

Grammar TextHeaderGrammar(const MessageSyntax& syntax) {
  return G::Sequence{{Literal(syntax.text_header), Literal(kMessageBody)}};
}

// A stray channel may come first.
Grammar HarmonyFinalHeaderGrammar(const MessageSyntax& syntax) {
  return G::Sequence{{G::Optional(Literal(syntax.text_header)), Literal(syntax.channel),
                      Literal("final"), EndOfHeader(syntax)}};
}

// A message without a recipient is for the user.
Grammar MuseTextHeaderGrammar(const MessageSyntax& syntax) {
  return G::AnyOf{{TextHeaderGrammar(syntax), Literal(kMessageBody)}};
}

Grammar AnswerInMessages(const AnswerForm& form, const Conversation& chat,
                         const std::optional<OutputFormat>& format) {
  const ChatDialect& dialect = form.dialect;
  const MessageSyntax& syntax = *dialect.messages;
  const bool is_free = form.kind == Kind::kFree;
  const G start = G::Sequence{{Literal(kMessageStart), Literal("assistant")}};
  const G next = G::Sequence{{Literal(dialect.reasoning.close), start}};
  const G body = FreeBody(dialect);

  // These are the messages that another follows, and those with which the answer ends.
  G::AnyOf early{{G::Sequence{{Literal(dialect.reasoning.open), body}}}}, last;
  if (is_free) {
    early.options.push_back(G::Sequence{{syntax.aside_header(syntax), body}});
    last.options.push_back(early.options.back());
  }
  if (form.kind != Kind::kCalls) {
    last.options.push_back(
        G::Sequence{{syntax.final_header(syntax), format ? G::Of(*format) : body}});
  }
  if (!form.tools.empty()) {
    G call = dialect.call_grammar(
        dialect,
        {.tools = form.tools, .takes_unlisted = is_free && form.takes_unlisted, .kind = form.kind});
    const bool several = !syntax.call_ends_answer && !form.one_call;
    if (several && is_free) {
      early.options.push_back(call);
    } else if (several) {
      call = G::Sequence{{G::Repeat{{call, next}}, call}};
    }
    last.options.push_back(std::move(call));
  }
  G messages = G::Sequence{{G::Repeat{{std::move(early), next}}, std::move(last)}};
  if (chat.add_generation_prompt) return messages;
  if (!chat.continue_final_message) return G::Sequence{{start, std::move(messages)}};
  return G::Sequence{{body, G::Optional(G::Sequence{{next, std::move(messages)}})}};
}

Grammar OnlyCalls(const AnswerForm& form) {
  G calls = form.dialect.call_grammar(
      form.dialect, {.tools = form.tools, .several = !form.one_call, .kind = form.kind});
  if (form.one_call) return calls;
  return G::Repeat{{std::move(calls), Spaced("[ \\n]?")}, 1};
}

Grammar TextWithCalls(const AnswerForm& form) {
  const ChatDialect& dialect = form.dialect;
  if (dialect.markers_are_optional) return WordsOr(TextWithUnmarkedCalls(form.tools), dialect);
  G::FreeText text;
  for (const std::string_view marker : {dialect.open, dialect.other_open, dialect.inner_open}) {
    if (!marker.empty()) text.without.emplace_back(marker);
  }
  G calls = dialect.call_grammar(
      dialect, {form.tools, form.takes_unlisted, /*several=*/!form.one_call, form.kind});
  return G::Sequence{{text, G::Repeat{{std::move(calls), text}}}};
}

std::array<std::string, 2> NameMembers(const std::string& name) {
  return {R"("name": )" + AsJsonString(name), R"("name":)" + AsJsonString(name)};
}

}  // namespace nibble
