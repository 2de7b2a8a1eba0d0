#include "server/parse/call_grammar.h"

#include <utility>
#include <vector>

#include "absl/strings/str_replace.h"
#include "server/parse/json_text.h"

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

  G::Sequence free_call{{std::move(free_names), shape.between}};
  // Raw strings cannot hold every text, so among free text such arguments are left to that text.
  // JSON can, and there the next call of a list would otherwise escape the grammar.
  if (is_json || rules.kind != Kind::kFree) {
    free_call.parts.push_back(G::Value{R"({"type": "object"})", shape.notation, true});
    free_call.parts.push_back(shape.after);
  } else if (shape.notation == G::Notation::kGemma) {
    free_call.parts.push_back(Spaced("[{(]"));
  }
  calls.options.push_back(std::move(free_call));
  return calls;
}

// The patterns are those of the members before the name, of the arguments' key, and of the members
// after the arguments.
G JsonCall(const CallRules& rules, const std::string& before = "",
           const std::string& key = "arguments", const std::string& after = "") {
  const CallShape shape{.between = Spaced(R"("~,~")" + key + R"("~:~)"),
                        .after = Spaced(after + R"(~\})")};
  return G::Sequence{{Spaced(R"(\{~)" + before + R"("name"~:~")"), NamedCall(shape, rules)}};
}

// The last comma is optional rather than absent, so that each schema occurs once in the grammar.
G JsonList(G call, const CallRules& rules) {
  if (!rules.several) return call;
  return G::Repeat{{std::move(call), Spaced("(,~)?")}, 1};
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
  return G::Sequence{{std::move(open), JsonCall(rules), std::move(close)}};
}

Grammar JsonArrayCallGrammar(const ChatDialect& dialect, const CallRules& rules) {
  G call = JsonCall(rules, "", "arguments", R"((,~"id"~:~"[A-Za-z0-9]{9}")?)");
  return G::Sequence{{OpeningMarker(dialect), Spaced(R"(~\[~)"), JsonList(std::move(call), rules),
                      Spaced(R"(~\])")}};
}

Grammar LlamaCallGrammar(const ChatDialect& dialect, const CallRules& rules) {
  // Beside a format only the marker tells a call from a value.
  G open = rules.kind == Kind::kValue ? Literal(dialect.open) : G::Optional(Literal(dialect.open));
  return G::Sequence{{std::move(open),
                      JsonCall(rules, R"(("type"~:~"function"~,~)?)", "(parameters|arguments)"),
                      rules.several ? Spaced(";?") : Literal("")}};
}

Grammar PlainJsonCallGrammar(const ChatDialect& dialect, const CallRules& rules) {
  if (rules.kind == Kind::kValue) return HermesCallGrammar(dialect, rules);
  if (!rules.several) return JsonCall(rules);
  return G::Sequence{{Spaced(R"((\[~)?)"), JsonList(JsonCall(rules), rules), Spaced(R"((~\])?)")}};
}

Grammar MistralArgsCallGrammar(const ChatDialect& dialect, const CallRules& rules) {
  const G id = G::Sequence{{Literal("[CALL_ID]"), G::Regex{"[A-Za-z0-9]{9}"}}};
  const CallShape shape{.between = G::Sequence{{G::Optional(id), Literal("[ARGS]")}},
                        .after = Literal("")};
  return G::Sequence{{Literal(dialect.open), NamedCall(shape, rules)}};
}

Grammar XmlCallGrammar(const ChatDialect& dialect, const CallRules& rules) {
  G open = G::Sequence{{Literal(dialect.open), Spaced("~")}};
  if (rules.kind == Kind::kFree) open = G::Optional(std::move(open));
  const CallShape shape{G::Notation::kXmlParameters, Spaced(">~"),
                        G::Sequence{{Literal("</function>"), Spaced("~"), Literal(dialect.close)}}};
  return G::Sequence{{std::move(open), Literal(dialect.inner_open), NamedCall(shape, rules)}};
}

Grammar GemmaCallGrammar(const ChatDialect& dialect, const CallRules& rules) {
  const CallShape shape{G::Notation::kGemma, Literal(""), Literal(dialect.close)};
  return G::Sequence{{Literal(dialect.open), Literal("call:"), NamedCall(shape, rules)}};
}

Grammar OnlyCalls(const AnswerForm& form) {
  G calls = form.dialect.call_grammar(
      form.dialect, {.tools = form.tools, .several = !form.one_call, .kind = form.kind});
  if (form.one_call) return calls;
  return G::Repeat{{std::move(calls), Spaced("[ \\n]?")}, 1};
}

Grammar TextWithCalls(const AnswerForm& form) {
  const ChatDialect& dialect = form.dialect;
  G::FreeText text;
  G::AnyOf calls;
  if (dialect.markers_are_optional) {
    for (const auto& [name, tool] : form.tools) {
      if (!tool.held) continue;
      const auto [spaced, compact] = NameMembers(name);
      text.without.insert(text.without.end(), {spaced, compact});
      calls.options.push_back(
          G::Sequence{{G::AnyOf{{Literal(spaced), Literal(compact)}},
                       Spaced(R"x(~,~"(arguments|parameters)"~:~)x"),
                       HeldArguments(tool, G::Notation::kJson), Spaced(R"(~\})")}});
    }
    if (calls.options.empty()) return text;
  } else {
    for (const std::string_view marker : {dialect.open, dialect.other_open, dialect.inner_open}) {
      if (!marker.empty()) text.without.emplace_back(marker);
    }
    calls.options.push_back(dialect.call_grammar(
        dialect, {form.tools, form.takes_unlisted, /*several=*/!form.one_call, form.kind}));
  }
  return G::Sequence{{text, G::Repeat{{std::move(calls), text}}}};
}

std::array<std::string, 2> NameMembers(const std::string& name) {
  return {R"("name": )" + AsJsonString(name), R"("name":)" + AsJsonString(name)};
}

}  // namespace nibble
