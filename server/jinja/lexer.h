#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace nibble::jinja {

struct Token {
  enum Kind {
    kText,
    kOutputBegin,
    kOutputEnd,
    kTagBegin,
    kTagEnd,
    kName,
    kSymbol,
    kString,  // With its escapes resolved.
    kInteger,
    kFloat,
    kEnd,
  };

  Kind kind;
  std::string text;
  int line;
};

// Cuts a template into tokens, the last of which is kEnd. Comments go, and so does the white space
// that `-`, trim_blocks and lstrip_blocks remove. Every kind of line end becomes \n.
std::vector<Token> Tokenize(std::string_view source);

}  // namespace nibble::jinja
