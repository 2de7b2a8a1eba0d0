#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/spec/sampling.h"
#include "server/grammar/constraint.h"
#include "server/text/tokenizer.h"

namespace nibble {

inline void Allow(TokenMask& mask, int32_t token) { mask[token / 32] |= 1u << token % 32; }

// A model's tokens as constraints see them. It never changes.
class Vocabulary {
 public:
  Vocabulary(std::shared_ptr<const Tokenizer> tokenizer, int size, std::vector<int32_t> eos_tokens);

  const Tokenizer& tokenizer() const { return *tokenizer_; }
  int size() const { return size_; }
  std::span<const int32_t> eos_tokens() const { return eos_tokens_; }
  TokenMask EmptyMask() const { return TokenMask(MaskWords(size_)); }

  // What a token adds to a formatted value. Empty for control tokens, which have no place in one:
  // EOS, special tokens, and whole tags such as <think>, which tokenizers often leave unmarked.
  std::string_view TextOf(int32_t token) const;

  // The tokens that keep a text valid UTF-8, given the bytes of its unfinished last character.
  const TokenMask& ValidAfter(std::string_view unfinished) const;

 private:
  std::shared_ptr<const Tokenizer> tokenizer_;
  int size_;
  std::vector<int32_t> eos_tokens_;
  std::vector<TokenMask> valid_after_;  // By kind of unfinished character.
};

}  // namespace nibble
