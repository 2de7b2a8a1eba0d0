#include "server/jinja/characters.h"

#include <utf8proc.h>

#include "server/jinja/limits.h"
#include "server/text/utf8.h"

namespace nibble::jinja {
namespace {

enum class Case { kLower, kUpper, kTitle };

bool InCategories(char32_t character, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(character);
  return category >= first && category <= last;
}

bool IsCased(char32_t character) {
  return InCategories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
}

bool HasOnlyCase(std::string_view text, utf8proc_category_t wanted) {
  Budget::ChargeScan(text.size());
  bool found = false;
  for (; !text.empty(); text.remove_prefix(FirstCharacter(text).bytes)) {
    const char32_t character = FirstCharacter(text).code_point;
    if (!IsCased(character)) continue;
    if (utf8proc_category(character) != wanted) return false;
    found = true;
  }
  return found;
}

bool EndsWord(std::string_view text, size_t offset) {
  const std::string_view after = text.substr(offset + FirstCharacter(text.substr(offset)).bytes);
  return offset > 0 && IsCased(LastCharacter(text.substr(0, offset)).code_point) &&
         (after.empty() || !IsCased(FirstCharacter(after).code_point));
}

void AppendRaised(char32_t character, Case target, std::string& out) {
  const auto raise = target == Case::kUpper ? utf8proc_toupper : utf8proc_totitle;
  // A letter without a capital of its own, such as sharp s, is raised as what it folds to.
  utf8proc_int32_t folded[4];
  const utf8proc_ssize_t count =
      utf8proc_category(character) == UTF8PROC_CATEGORY_LU
          ? 1
          : utf8proc_decompose_char(character, folded, 4, UTF8PROC_CASEFOLD, nullptr);
  if (count == 1) return AppendCharacter(raise(character), out);
  for (int index = 0; index < count; ++index) {
    const bool raised = index == 0 || target == Case::kUpper;
    AppendCharacter(raised ? raise(folded[index]) : folded[index], out);
  }
}

// `choose` sees the character before, which at the start is a space.
String Recase(const String& text, Case (*choose)(char32_t before, size_t offset)) {
  char32_t before = ' ';
  return text.Rewrite([&](char32_t character, size_t offset, std::string& out) {
    const Case target = choose(before, offset);
    before = character;
    if (target != Case::kLower) {
      AppendRaised(character, target, out);
    } else if (character == U'\u0130') {
      out += "i\u0307";
    } else if (character == U'\u03A3' && EndsWord(text.view(), offset)) {
      out += "\u03C2";
    } else {
      AppendCharacter(utf8proc_tolower(character), out);
    }
  });
}

}  // namespace

bool IsSpace(char32_t character) {
  return (character >= '\t' && character <= '\r') || (character >= 0x1C && character <= ' ') ||
         character == 0x85 || InCategories(character, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool IsLineBreak(char32_t character) {
  return (character >= '\n' && character <= '\r') || (character >= 0x1C && character <= 0x1E) ||
         character == 0x85 || character == 0x2028 || character == 0x2029;
}

bool IsPrintable(char32_t character) {
  return character == ' ' || InCategories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

bool IsLetter(char32_t character) {
  return InCategories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool IsDecimal(char32_t character) { return utf8proc_category(character) == UTF8PROC_CATEGORY_ND; }

std::string_view WithoutLeadingSpace(std::string_view text) {
  while (!text.empty() && IsSpace(FirstCharacter(text).code_point)) {
    Budget::Charge(1);
    text.remove_prefix(FirstCharacter(text).bytes);
  }
  return text;
}

std::string_view WithoutTrailingSpace(std::string_view text) {
  while (!text.empty() && IsSpace(LastCharacter(text).code_point)) {
    Budget::Charge(1);
    text.remove_suffix(LastCharacter(text).bytes);
  }
  return text;
}

bool IsLower(std::string_view text) { return HasOnlyCase(text, UTF8PROC_CATEGORY_LL); }
bool IsUpper(std::string_view text) { return HasOnlyCase(text, UTF8PROC_CATEGORY_LU); }

String Lower(const String& text) {
  return Recase(text, [](char32_t, size_t) { return Case::kLower; });
}

String Upper(const String& text) {
  return Recase(text, [](char32_t, size_t) { return Case::kUpper; });
}

String Capitalize(const String& text) {
  return Recase(text, [](char32_t, size_t at) { return at == 0 ? Case::kTitle : Case::kLower; });
}

String TitleAsMethod(const String& text) {
  return Recase(
      text, [](char32_t before, size_t) { return IsCased(before) ? Case::kLower : Case::kTitle; });
}

String TitleAsFilter(const String& text) {
  return Recase(text, [](char32_t before, size_t) {
    const bool starts = IsSpace(before) || std::u32string_view(U"-({[<").find(before) != kNowhere;
    return starts ? Case::kUpper : Case::kLower;
  });
}

}  // namespace nibble::jinja
