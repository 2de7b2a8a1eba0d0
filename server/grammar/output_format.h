// The forms that a caller may demand of an answer: see docs/structured-output.md.
#pragma once

#include <string>
#include <variant>
#include <vector>

namespace nibble {

// JSON that validates against a schema.
struct JsonSchemaFormat {
  std::string schema;  // JSON text.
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

using OutputFormat = std::variant<JsonSchemaFormat, JsonObjectFormat, ChoiceFormat, RegexFormat>;

}  // namespace nibble
