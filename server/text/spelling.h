// The two ways in which a vocabulary, which is text, spells raw bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace nibble {

// Byte-level vocabularies give each byte a printable character: a space is U+0120, for example.
void AppendByteLevel(std::string_view bytes, std::string& spelling);
// Nothing if a character stands for no byte, as in some added tokens.
std::optional<std::string> FromByteLevel(std::string_view spelling);

// Byte-fallback vocabularies have a token for each byte, such as <0x0A>.
std::string ByteToken(uint8_t byte);
std::optional<uint8_t> FromByteToken(std::string_view spelling);

}  // namespace nibble
