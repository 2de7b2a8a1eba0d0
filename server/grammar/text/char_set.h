// Sets of Unicode code points, as the character classes of a regular expression need them.
#pragma once

#include <compare>
#include <optional>
#include <string_view>
#include <vector>

namespace nibble::grammar {

inline constexpr char32_t kLastCodePoint = 0x10FFFF;

struct CharRange {
  char32_t first, last;

  auto operator<=>(const CharRange&) const = default;
};

// The ranges of a normalized set are sorted, do not touch, and hold no surrogate.
using CharSet = std::vector<CharRange>;

CharSet Normalized(CharSet set);
CharSet Complement(CharSet set);

// These are \d, \w and \s as ECMA-262 defines them.
CharSet Digits();
CharSet WordCharacters();
CharSet Spaces();

// The set that \p{name} stands for, if the name is that of a general category, "Any" or "ASCII".
std::optional<CharSet> UnicodeProperty(std::string_view name);

}  // namespace nibble::grammar
