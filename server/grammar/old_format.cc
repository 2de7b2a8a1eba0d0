// Translates a format with a Preamble into a Grammar.
#include <nlohmann/json.hpp>

#include "server/grammar/compiler.h"

namespace nibble {
namespace {

using G = Grammar;

G CallsOf(const ToolCallFormat& format) {
  const G gap = G::Regex{" ?"};
  G::AnyOf call;
  for (const auto& [name, parameters] : format.tools) {
    call.options.push_back(
        G::Sequence{{G::Regex{R"(\{ ?"name" ?: ?)"}, G::Literal{nlohmann::json(name).dump()},
                     G::Regex{R"( ?, ?"arguments" ?: ?)"},
                     G::Value{.schema = parameters, .is_arguments = true, .label = name},
                     G::Regex{R"( ?\})"}}});
  }
  G::AnyOf forms;
  if (format.alone) forms.options.push_back(call);
  if (format.several) {
    forms.options.push_back(G::Sequence{
        {G::Literal{"["}, gap, call, G::Repeat{{G::Regex{" ?, ?"}, call}}, gap, G::Literal{"]"}}});
  }
  return forms;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Constraint>> ConstraintCompiler::Compile(
    const OutputFormat& format, const Preamble& preamble,
    const std::optional<ToolCallFormat>& escaped) const {
  const auto* calls = std::get_if<ToolCallFormat>(&format);
  G answer = calls ? CallsOf(*calls) : G::Of(format);
  const G newlines = G::Regex{"\\n{0,2}"};
  if (escaped) {
    answer =
        G::AnyOf{{answer, G::Sequence{{G::Literal{preamble.escape}, newlines, CallsOf(*escaped)}}}};
  }
  if (preamble.reasoning_end.empty()) return Compile(answer);
  const G thought =
      G::Sequence{{G::Literal{preamble.reasoning_start}, G::FreeText{{preamble.reasoning_end}},
                   G::Literal{preamble.reasoning_end}, newlines}};
  return Compile(
      G::Sequence{{preamble.reasoning_start.empty() ? thought : G::Optional(thought), answer}});
}

}  // namespace nibble
