#include "server/text/utf8.h"

#include <utf8proc.h>

#include <cstdint>

namespace nibble {

Utf8Character FirstCharacter(std::string_view text) {
  const uint8_t lead = text[0];
  if (lead < 0x80) return {Utf8Character::kValid, 1, lead};
  if (lead < 0xC2 || lead > 0xF4) return {Utf8Character::kInvalid, 1, 0};

  const size_t bytes = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code_point = lead & (0x7F >> bytes);
  for (size_t i = 1; i < bytes; ++i) {
    if (i == text.size()) return {Utf8Character::kUnfinished, i, 0};
    const uint8_t byte = text[i];
    if (byte < low || byte > high) return {Utf8Character::kInvalid, i, 0};
    code_point = code_point << 6 | (byte & 0x3F);
    low = 0x80;
    high = 0xBF;
  }
  return {Utf8Character::kValid, bytes, code_point};
}

Utf8Character LastCharacter(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && (text[start] & 0xC0) == 0x80) --start;
  return FirstCharacter(text.substr(start));
}

size_t ValidUtf8Bytes(std::string_view text) {
  size_t valid = 0;
  while (valid < text.size()) {
    const Utf8Character character = FirstCharacter(text.substr(valid));
    if (character.state != Utf8Character::kValid) break;
    valid += character.bytes;
  }
  return valid;
}

void AppendCharacter(char32_t code_point, std::string& text) {
  uint8_t bytes[4];
  text.append(reinterpret_cast<const char*>(bytes), utf8proc_encode_char(code_point, bytes));
}

std::string_view AppendRepaired(std::string_view bytes, std::string& text) {
  while (!bytes.empty()) {
    const Utf8Character character = FirstCharacter(bytes);
    if (character.state == Utf8Character::kUnfinished) break;
    const bool valid = character.state == Utf8Character::kValid;
    text += valid ? bytes.substr(0, character.bytes) : kReplacementCharacter;
    bytes.remove_prefix(character.bytes);
  }
  return bytes;
}

}  // namespace nibble
