// The forms that a caller may demand of an answer: see docs/structured-output.md.
#pragma once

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

// {"name": NAME, "arguments": VALUE} for one of the tools, with the keys in that order.
struct ToolCallFormat {
  struct Tool {
    std::string name;
    std::string parameters;  // A JSON Schema, in which "#" is its own root. Empty for none.
  };
  std::vector<Tool> tools;
};

using OutputFormat = std::variant<JsonSchemaFormat, JsonObjectFormat, ChoiceFormat, ToolCallFormat>;

// Free text that may come before the formatted value. Markers are found in the answer's
// Tokenizer::Piece's, so a special token counts as its spelling. The value follows `end` at once.
struct ReasoningMarkers {
  // The answer either begins with this, or is the value alone. Empty if the prompt has opened the
  // reasoning already.
  std::string start;
  std::string end;  // Empty if there is no reasoning.
};

}  // namespace nibble
