#include "server/text/nfc.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <vector>

#include "base/check.h"
#include "server/text/utf8.h"

namespace nibble {
namespace {

struct Range {
  char32_t first;
  char32_t last;
};

// `tokenizers` normalizes with the tables of Unicode 9, so the marks and compositions added since
// must pass through untouched. So must U+11A7, which older utf8proc drops after a Hangul syllable.
constexpr Range kUntouched[] = {
    {0x07FD, 0x07FD},   {0x0897, 0x089F},   {0x08CA, 0x08D3},   {0x09FE, 0x09FE},
    {0x0C3C, 0x0C3C},   {0x0D3B, 0x0D3C},   {0x0EBA, 0x0EBA},   {0x11A7, 0x11A7},
    {0x1715, 0x1715},   {0x1ABF, 0x1AFF},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},
    {0x105C0, 0x105F3}, {0x10D24, 0x10D27}, {0x10D69, 0x10D6D}, {0x10EAB, 0x10F85},
    {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x11380, 0x113E2}, {0x1145E, 0x1145E},
    {0x11839, 0x11A99}, {0x11D42, 0x11F42}, {0x1611E, 0x1612F}, {0x16D63, 0x16FF1},
    {0x1E08F, 0x1E6F5},
};

bool IsUntouched(char32_t code_point) {
  const Range* range = std::ranges::lower_bound(kUntouched, code_point, {}, &Range::last);
  return range != std::end(kUntouched) && range->first <= code_point;
}

int CombiningClass(int32_t code_point) {
  return utf8proc_get_property(code_point)->combining_class;
}

void AppendDecomposed(char32_t code_point, std::vector<int32_t>& decomposed) {
  constexpr int kMaxParts = 4;  // Of any canonical decomposition.
  int32_t parts[kMaxParts];
  const auto count =
      utf8proc_decompose_char(code_point, parts, kMaxParts, UTF8PROC_DECOMPOSE, nullptr);
  NIBBLE_CHECK(count > 0 && count <= kMaxParts);
  decomposed.insert(decomposed.end(), parts, parts + count);
}

// Moves `decomposed` to the end of `text`, composed.
void Compose(std::vector<int32_t>& decomposed, std::string& text) {
  // utf8proc's own NFC orders marks with a bubble sort, which a long run of them makes quadratic.
  for (auto run = decomposed.begin(); run != decomposed.end();) {
    run = std::find_if(run, decomposed.end(), CombiningClass);
    const auto run_end = std::find_if_not(run, decomposed.end(), CombiningClass);
    if (run_end - run > 1) std::ranges::stable_sort(run, run_end, {}, CombiningClass);
    run = run_end;
  }
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  decomposed.resize(utf8proc_normalize_utf32(decomposed.data(), decomposed.size(), options));
  for (const int32_t code_point : decomposed) AppendCharacter(code_point, text);
  decomposed.clear();
}

}  // namespace

std::string ToNfc(std::string_view text) {
  std::string normalized;
  normalized.reserve(text.size());
  std::vector<int32_t> decomposed;
  while (!text.empty()) {
    const Utf8Character character = FirstCharacter(text);
    // ASCII changes only when a mark follows it.
    const bool settled = character.bytes == 1
                             ? text.size() == 1 || static_cast<uint8_t>(text[1]) < 0x80
                             : IsUntouched(character.code_point);
    if (settled) {
      if (!decomposed.empty()) Compose(decomposed, normalized);
      normalized += text.substr(0, character.bytes);
    } else {
      AppendDecomposed(character.code_point, decomposed);
    }
    text.remove_prefix(character.bytes);
  }
  Compose(decomposed, normalized);
  return normalized;
}

}  // namespace nibble
