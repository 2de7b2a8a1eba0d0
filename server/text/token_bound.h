#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "server/text/added_tokens.h"
#include "server/text/bpe.h"
#include "server/text/normalizer.h"
#include "server/text/pre_tokenizer.h"

namespace nibble {

// A lower bound on the number of tokens in a text. It counts the bytes that are sure to end up
// inside some token, and divides by the length of the longest token.
class TokenBound {
 public:
  TokenBound() = default;  // Always 0.
  TokenBound(const Normalizer& normalizer, const PreTokenizer& pre_tokenizer, const Bpe& bpe,
             std::span<const AddedToken> added_tokens);

  int64_t MinTokens(std::string_view text) const;

 private:
  // How much of each byte survives, in quarters, since NFC can shrink text almost fourfold.
  std::array<uint8_t, 256> quarters_of_byte_{};
  int64_t longest_token_bytes_ = 1;
};

}  // namespace nibble
