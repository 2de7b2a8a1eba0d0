// UTF-8 that may be cut short or invalid, as a model's tokens are.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace nibble {

inline constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

struct Utf8Character {
  enum State { kValid, kUnfinished, kInvalid };

  State state;
  // If invalid, the bytes that one U+FFFD replaces: Unicode's "maximal subpart".
  size_t bytes;
  char32_t code_point;  // If valid.
};

// `text` must not be empty.
Utf8Character FirstCharacter(std::string_view text);
// `text` must be valid, and not empty.
Utf8Character LastCharacter(std::string_view text);

// The length of the longest prefix made of whole, valid characters.
size_t ValidUtf8Bytes(std::string_view text);

void AppendCharacter(char32_t code_point, std::string& text);

// Appends `bytes` to `text` with U+FFFD for whatever is invalid. Returns the start of an unfinished
// last character, which it does not append.
std::string_view AppendRepaired(std::string_view bytes, std::string& text);

}  // namespace nibble
