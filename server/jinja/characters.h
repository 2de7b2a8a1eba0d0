// Classes and cases of characters, as Python's str has them.
#pragma once

#include <string_view>

#include "server/jinja/marked_string.h"

namespace nibble::jinja {

bool IsSpace(char32_t character);
bool IsLineBreak(char32_t character);
bool IsPrintable(char32_t character);
bool IsLetter(char32_t character);
bool IsDecimal(char32_t character);

// Views into `text`.
std::string_view WithoutLeadingSpace(std::string_view text);
std::string_view WithoutTrailingSpace(std::string_view text);

// There is a cased character, and none of another case.
bool IsLower(std::string_view text);
bool IsUpper(std::string_view text);

String Lower(const String& text);
String Upper(const String& text);
String Capitalize(const String& text);
// The method `title` starts a word after anything without case, and the filter only after space, a
// hyphen or an opening bracket.
String TitleAsMethod(const String& text);
String TitleAsFilter(const String& text);

}  // namespace nibble::jinja
