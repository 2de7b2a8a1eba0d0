#include "server/text/token_bound.h"

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "server/text/spelling.h"

namespace nibble {
namespace {

constexpr int kQuartersInByte = 4;

bool HasByteLevelToken(const Bpe& bpe, int byte) {
  std::string spelling;
  AppendByteLevel(std::string(1, byte), spelling);
  return bpe.Find(spelling).has_value();
}

// In a byte-level vocabulary each character stands for one byte.
int64_t BytesCovered(std::string_view spelling, bool byte_level) {
  return std::ranges::count_if(spelling,
                               [&](char byte) { return !byte_level || (byte & 0xC0) != 0x80; });
}

}  // namespace

TokenBound::TokenBound(const Normalizer& normalizer, const PreTokenizer& pre_tokenizer,
                       const Bpe& bpe, std::span<const AddedToken> added_tokens) {
  const bool byte_level = pre_tokenizer.byte_level();
  for (const auto& [spelling, id] : bpe.vocabulary()) {
    longest_token_bytes_ = std::max(longest_token_bytes_, BytesCovered(spelling, byte_level));
  }
  bool swallows_space = false;
  for (const AddedToken& token : added_tokens) {
    longest_token_bytes_ = std::max<int64_t>(longest_token_bytes_, token.pattern.size());
    swallows_space = swallows_space || token.lstrip || token.rstrip;
  }
  if (normalizer.shrinkage() == Normalizer::Shrinkage::kUnbounded || pre_tokenizer.drops_text()) {
    return;
  }

  // BPE drops or fuses what it has no token for.
  std::array<bool, 256> has_token{};
  for (int byte = 0; byte < 256; ++byte) {
    has_token[byte] = bpe.has_full_byte_fallback() || (byte_level && HasByteLevelToken(bpe, byte));
  }
  const bool rewrites = !normalizer.empty() || pre_tokenizer.marks_spaces();
  if (rewrites && std::ranges::count(has_token, false) > 0) return;

  const bool composes = normalizer.shrinkage() == Normalizer::Shrinkage::kComposition;
  for (int byte = 0; byte < 256; ++byte) {
    const bool ascii = absl::ascii_isascii(byte);
    const bool may_be_space = !ascii || absl::ascii_isspace(byte);
    if (!has_token[byte] || (swallows_space && may_be_space)) continue;
    quarters_of_byte_[byte] = composes && !ascii ? 1 : kQuartersInByte;
  }
}

int64_t TokenBound::MinTokens(std::string_view text) const {
  int64_t quarters = 0;
  for (const uint8_t byte : text) quarters += quarters_of_byte_[byte];
  return quarters / (kQuartersInByte * longest_token_bytes_);
}

}  // namespace nibble
