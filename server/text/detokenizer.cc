#include "server/text/detokenizer.h"

#include <algorithm>
#include <utility>

#include "server/text/decoder.h"
#include "server/text/utf8.h"

namespace nibble {

Detokenizer::Detokenizer(const Tokenizer& tokenizer, std::span<const int32_t> prompt)
    : decoder_(&tokenizer.decoder()), at_start_(std::ranges::all_of(prompt, [&](int32_t id) {
        return decoder_->token(id).kind == Decoder::Kind::kSkipped;
      })) {}

std::string Detokenizer::Push(int32_t id) {
  const Decoder::Token& token = decoder_->token(id);
  if (token.kind == Decoder::Kind::kSkipped) return "";
  const bool is_byte = token.kind == Decoder::Kind::kByte;
  std::string text = in_byte_run_ && !is_byte ? Flush() : "";
  in_byte_run_ = is_byte;
  unfinished_ += std::exchange(at_start_, false) ? decoder_->BytesAtStart(id) : token.bytes;

  if (is_byte && !unfinished_.empty() &&
      (byte_run_invalid_ || FirstCharacter(unfinished_).state == Utf8Character::kInvalid)) {
    text = Flush();
    byte_run_invalid_ = true;
    return text;
  }
  unfinished_.erase(0, unfinished_.size() - AppendRepaired(unfinished_, text).size());
  return text;
}

std::string Detokenizer::Flush() {
  // Byte fallback gives one U+FFFD for each byte, and byte level one for the character.
  const size_t count = in_byte_run_ ? unfinished_.size() : !unfinished_.empty();
  std::string text;
  for (size_t i = 0; i < count; ++i) text += kReplacementCharacter;
  unfinished_.clear();
  byte_run_invalid_ = false;
  return text;
}

}  // namespace nibble
