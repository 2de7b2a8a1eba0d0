#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "server/grammar/constraint.h"
#include "server/grammar/match/token_trie.h"
#include "server/grammar/text/dfa.h"

namespace nibble {
class Tokenizer;
}

namespace nibble::grammar {

inline void Allow(TokenMask& mask, int32_t token) { mask[token >> 5] |= 1u << (token & 31); }
inline void Deny(TokenMask& mask, int32_t token) { mask[token >> 5] &= ~(1u << (token & 31)); }

// A model's tokens as constraints see them. It never changes.
class Vocabulary {
 public:
  Vocabulary(std::shared_ptr<const Tokenizer> tokenizer, int size, std::vector<int32_t> eos_tokens);

  std::span<const int32_t> eos_tokens() const { return eos_tokens_; }
  TokenMask EmptyMask() const;

  std::string_view Piece(int32_t token) const;
  // A special token can spell a marker, and is never part of a value.
  bool IsSpecial(int32_t token) const;
  // The special tokens or the others, by their pieces. Neither trie has an EOS token.
  const TokenTrie& trie(bool special) const { return tries_[special]; }

  // Whether some tokens that are not special join to this text.
  bool CanSpell(std::string_view text) const;
  // The texts without an ASCII character that no token has.
  const DfaPtr& spellable() const { return spellable_; }

 private:
  std::shared_ptr<const Tokenizer> tokenizer_;
  int size_;
  std::vector<int32_t> eos_tokens_;
  TokenTrie tries_[2];
  DfaPtr spellable_;
};

}  // namespace nibble::grammar
