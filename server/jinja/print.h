// Values as text, the way Python writes them. An escape takes the mark of its character.
#pragma once

#include <optional>
#include <string>

#include "server/jinja/value.h"

namespace nibble::jinja {

// Python's str and repr. They fail for functions, generators and the like, where Python would show
// its own insides.
void Print(const Value& value, String& out);
void PrintRepr(const Value& value, String& out);
Value ToString(const Value& value);

// Gives markup, and leaves markup alone.
Value EscapeHtml(const Value& value);

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<String> indent;
  String after_item{", "};
  String after_key{": "};
};

// Python's json.dumps.
String ToJson(const Value& value, const JsonStyle& style);

}  // namespace nibble::jinja
