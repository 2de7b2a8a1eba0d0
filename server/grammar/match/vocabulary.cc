#include "server/grammar/match/vocabulary.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/spec/sampling.h"
#include "server/text/decoder.h"
#include "server/text/tokenizer.h"

namespace nibble::grammar {

Vocabulary::Vocabulary(std::shared_ptr<const Tokenizer> tokenizer, int size,
                       std::vector<int32_t> eos_tokens)
    : tokenizer_(std::move(tokenizer)), size_(size), eos_tokens_(std::move(eos_tokens)) {
  std::vector<TokenTrie::Entry> entries[2];
  std::array<bool, 256> used = {};
  for (int32_t token = 0; token < size_; ++token) {
    const std::string_view piece = Piece(token);
    if (piece.empty() || std::ranges::count(eos_tokens_, token) > 0) continue;
    const bool special = IsSpecial(token);
    entries[special].emplace_back(piece, token);
    for (const uint8_t byte : piece) used[byte] |= !special;
  }
  for (const bool special : {false, true}) tries_[special] = TokenTrie(std::move(entries[special]));

  CharSet missing;
  for (char32_t c = 0; c < 0x80; ++c) {
    if (!used[c]) missing.push_back({c, c});
  }
  Dfa::State only{.accepts = true};
  for (const auto& [first, last] : Complement(missing)) only.edges.push_back({first, last, 0});
  spellable_ = std::make_shared<Dfa>(std::vector{std::move(only)});
}

TokenMask Vocabulary::EmptyMask() const { return TokenMask(MaskWords(size_)); }

std::string_view Vocabulary::Piece(int32_t token) const { return tokenizer_->Piece(token); }

bool Vocabulary::IsSpecial(int32_t token) const {
  return tokenizer_->decoder().token(token).kind == Decoder::Kind::kSkipped;
}

bool Vocabulary::CanSpell(std::string_view text) const {
  const TokenTrie& pieces = trie(/*special=*/false);
  std::vector<bool> reached(text.size() + 1);
  reached[0] = true;
  for (size_t start = 0; start < text.size(); ++start) {
    const TokenTrie::Node* node = &pieces.root();
    for (size_t end = start; reached[start] && end < text.size(); ++end) {
      const std::span<const TokenTrie::Node> children = pieces.children(*node);
      const uint8_t byte = text[end];
      const auto child = std::ranges::lower_bound(children, byte, {}, &TokenTrie::Node::byte);
      if (child == children.end() || child->byte != byte) break;
      node = &*child;
      if (!pieces.values(*node).empty()) reached[end + 1] = true;
    }
  }
  return reached.back();
}

}  // namespace nibble::grammar
