// The forms that a caller may demand of an answer: see docs/structured-output.md.
#pragma once

#include <compare>
#include <string>
#include <variant>
#include <vector>

namespace nibble {

// JSON that validates against a schema.
struct JsonSchemaFormat {
  std::string schema;  // JSON text. Properties are generated in its order.
};

// Any JSON object.
struct JsonObjectFormat {};

// Exactly one of these texts.
struct ChoiceFormat {
  std::vector<std::string> choices;
};

// A text that an ECMA-262 regular expression matches as a whole.
struct RegexFormat {
  std::string pattern;
};

// {"name": NAME, "arguments": VALUE} for one of the tools, with the keys in that order.
struct ToolCallFormat {
  struct Tool {
    std::string name;
    std::string parameters;  // A JSON Schema, in which "#" is its own root. Empty for none.
  };
  std::vector<Tool> tools;
  // With both, either.
  bool alone = true;
  bool several = false;  // An array of one or more such calls.
};

using OutputFormat =
    std::variant<JsonSchemaFormat, JsonObjectFormat, ChoiceFormat, RegexFormat, ToolCallFormat>;

// What may come before the formatted value. Markers are spellings, of one token or of several.
struct Preamble {
  // The answer may begin with this. Empty if the prompt has opened the reasoning already.
  std::string reasoning_start;
  // Reasoning is free text, up to the first place where its tokens' pieces spell this. Up to two
  // newlines may follow. Empty if there is no reasoning.
  std::string reasoning_end;
  // If not empty, it may come next, and then another format holds: a tool call's opening.
  std::string escape;

  auto operator<=>(const Preamble&) const = default;
};

}  // namespace nibble
