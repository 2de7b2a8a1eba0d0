#include "server/grammar/text/char_set.h"

#include <utf8proc.h>

#include <algorithm>
#include <map>
#include <string>
#include <utility>

namespace nibble::grammar {
namespace {

// The code points of each general category, by its two-letter name.
const std::map<std::string, CharSet>& Categories() {
  static const auto* const categories = [] {
    auto* sets = new std::map<std::string, CharSet>;
    for (char32_t first = 0, next = 0; first <= kLastCodePoint; first = next) {
      const utf8proc_category_t category = utf8proc_category(first);
      while (next <= kLastCodePoint && utf8proc_category(next) == category) ++next;
      (*sets)[utf8proc_category_string(first)].push_back({first, next - 1});
    }
    return sets;
  }();
  return *categories;
}

}  // namespace

CharSet Normalized(CharSet set) {
  std::ranges::sort(set);
  CharSet merged;
  const auto add = [&](char32_t first, char32_t last) {
    if (first > last) return;
    if (merged.empty() || first > merged.back().last + 1) return merged.push_back({first, last});
    merged.back().last = std::max(merged.back().last, last);
  };
  for (const auto& [first, last] : set) add(first, std::min<char32_t>(last, 0xD7FF));
  for (const auto& [first, last] : set) add(std::max<char32_t>(first, 0xE000), last);
  return merged;
}

CharSet Complement(CharSet set) {
  CharSet others;
  char32_t next = 0;
  for (const auto& [first, last] : Normalized(std::move(set))) {
    if (first > next) others.push_back({next, first - 1});
    next = last + 1;
  }
  others.push_back({next, kLastCodePoint});
  return Normalized(std::move(others));
}

CharSet Digits() { return {{'0', '9'}}; }

CharSet WordCharacters() { return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}; }

CharSet Spaces() {
  return {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
          {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
}

std::optional<CharSet> UnicodeProperty(std::string_view name) {
  if (name == "Any") return Complement({});
  if (name == "ASCII") return CharSet{{0, 0x7F}};
  constexpr std::pair<std::string_view, std::string_view> kLongNames[] = {
      {"Letter", "L"},
      {"Lowercase_Letter", "Ll"},
      {"Uppercase_Letter", "Lu"},
      {"Mark", "M"},
      {"Number", "N"},
      {"Decimal_Number", "Nd"},
      {"Symbol", "S"},
      {"Punctuation", "P"},
      {"Separator", "Z"}};
  for (const auto& [full, abbreviation] : kLongNames) {
    if (name == full) name = abbreviation;
  }
  CharSet set;
  for (const auto& [category, ranges] : Categories()) {
    if (category.starts_with(name)) set.insert(set.end(), ranges.begin(), ranges.end());
  }
  if (name.empty() || set.empty()) return std::nullopt;
  return Normalized(std::move(set));
}

}  // namespace nibble::grammar
