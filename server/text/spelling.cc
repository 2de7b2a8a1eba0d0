#include "server/text/spelling.h"

#include <array>
#include <charconv>

#include "server/text/utf8.h"

namespace nibble {
namespace {

// A byte that is printable in Latin-1 stands for itself. The other 68 count up from U+0100.
struct Alphabet {
  constexpr Alphabet() {
    byte_of.fill(-1);
    int next_spare = 0x100;
    for (int byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
      character_of[byte] = printable ? byte : next_spare++;
      byte_of[character_of[byte]] = byte;
    }
  }

  std::array<char32_t, 256> character_of{};
  std::array<int16_t, 0x100 + 68> byte_of{};
};
constexpr Alphabet kAlphabet;

}  // namespace

void AppendByteLevel(std::string_view bytes, std::string& spelling) {
  for (const uint8_t byte : bytes) AppendCharacter(kAlphabet.character_of[byte], spelling);
}

std::optional<std::string> FromByteLevel(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const Utf8Character character = FirstCharacter(spelling);
    if (character.code_point >= kAlphabet.byte_of.size()) return std::nullopt;
    const int byte = kAlphabet.byte_of[character.code_point];
    if (byte < 0) return std::nullopt;
    bytes += static_cast<char>(byte);
    spelling.remove_prefix(character.bytes);
  }
  return bytes;
}

std::string ByteToken(uint8_t byte) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  return {'<', '0', 'x', kDigits[byte / 16], kDigits[byte % 16], '>'};
}

std::optional<uint8_t> FromByteToken(std::string_view spelling) {
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || spelling[5] != '>') {
    return std::nullopt;
  }
  uint8_t byte = 0;
  const char* end = &spelling[5];
  if (std::from_chars(&spelling[3], end, byte, 16).ptr != end) return std::nullopt;
  return byte;
}

}  // namespace nibble
