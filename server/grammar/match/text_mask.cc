#include "server/grammar/match/text_mask.h"

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"

namespace nibble::grammar {
namespace {

// Walks the vocabulary through a byte-level automaton of cursors, which it builds as it goes.
class Builder {
 public:
  Builder(const Vocabulary& vocabulary, const Dfa& dfa, Spelling spelling, bool counts)
      : vocabulary_(vocabulary), dfa_(dfa), spelling_(spelling), counts_(counts) {}

  TextMask Build(const TextCursor& cursor) {
    mask_.inside = vocabulary_.EmptyMask();
    for (const bool special : {false, true}) {
      if (special && spelling_ != Spelling::kBytes) continue;
      special_ = special;
      trie_ = &vocabulary_.trie(special);
      Walk(trie_->root(), *StateOf(cursor), 0, 0, false);
    }
    mask_.after_closer = TokenTrie(std::move(after_closer_));
    return std::move(mask_);
  }

  int64_t steps() const { return nodes_ / 4 + 64 * states_.size(); }

 private:
  struct State;
  struct Move {
    State* to = nullptr;  // It is null until the move is first needed.
    int length = 0;
  };
  struct State {
    TextCursor cursor;
    int room;  // The text needs this many more characters.
    std::array<Move, 256> moves = {};
  };

  State* StateOf(TextCursor cursor) {
    cursor.length = 0;
    State*& state = by_cursor_[cursor.Fingerprint()];
    if (state) return state;
    const int room = cursor.LeastLength(spelling_, dfa_);
    return state = room == kUnlimited ? &refused_ : &states_.emplace_back(State{cursor, room});
  }

  Move Follow(TextCursor cursor, uint8_t byte) {
    std::string unused;
    const Progress progress = cursor.Read(byte, spelling_, dfa_, unused);
    if (progress == Progress::kOpen) return {StateOf(cursor), cursor.length};
    const bool closes = progress == Progress::kClosed && dfa_.accepts(cursor.state);
    return {closes ? &closed_ : &refused_, cursor.length};
  }

  void Walk(const TokenTrie::Node& node, State& state, size_t depth, int length, bool could_end) {
    nodes_ += node.child_count;
    for (const TokenTrie::Node& child : trie_->children(node)) {
      Move& move = state.moves[child.byte];
      if (!move.to) move = Follow(state.cursor, child.byte);
      if (move.to == &refused_) {
        if (could_end) mask_.overruns[special_].push_back(&child);
      } else if (move.to == &closed_) {
        for (const int32_t token : trie_->values_below(child)) {
          const std::string_view rest = vocabulary_.Piece(token).substr(depth + 1);
          after_closer_.emplace_back(rest, mask_.exits.size());
          mask_.exits.push_back({token, length + move.length, rest.find(',') != rest.npos});
        }
      } else {
        for (const int32_t token : trie_->values(child)) {
          AddInside(token, length + move.length + move.to->room);
        }
        if (child.child_count == 0) continue;
        const bool can_end = !HasCloser(spelling_) && move.to->room == 0;
        Walk(child, *move.to, depth + 1, length + move.length, could_end || can_end);
      }
    }
  }

  void AddInside(int32_t token, uint32_t room) {
    Allow(mask_.inside, token);
    if (!counts_) return;
    mask_.most_room = std::max<int>(mask_.most_room, room);
    while (mask_.planes.size() < std::bit_width(room))
      mask_.planes.emplace_back(mask_.inside.size());
    for (; room != 0; room &= room - 1) Allow(mask_.planes[std::countr_zero(room)], token);
  }

  const Vocabulary& vocabulary_;
  const Dfa& dfa_;
  const Spelling spelling_;
  const bool counts_;
  bool special_ = false;
  const TokenTrie* trie_ = nullptr;
  State refused_{}, closed_{};
  std::deque<State> states_;
  absl::flat_hash_map<uint64_t, State*> by_cursor_;
  std::vector<TokenTrie::Entry> after_closer_;
  TextMask mask_;
  int64_t nodes_ = 0;
};

size_t BytesOf(const TextMask& mask) {
  return sizeof mask + (1 + mask.planes.size()) * mask.inside.size() * sizeof(uint32_t) +
         mask.exits.capacity() * sizeof(TextMask::Exit) + mask.after_closer.bytes() +
         (mask.overruns[0].capacity() + mask.overruns[1].capacity()) * sizeof(void*);
}

}  // namespace

void TextMask::AddInside(int room, TokenMask& mask) const {
  if (room >= most_room) {
    std::ranges::transform(mask, inside, mask.begin(), std::bit_or());
    return;
  }
  // This compares 32 tokens' needs with `room` at once, from the lowest bit to the highest.
  TokenMask fits = inside;
  for (size_t bit = 0; bit < planes.size(); ++bit) {
    const TokenMask& plane = planes[bit];
    if (room >> bit & 1) {
      for (size_t i = 0; i < fits.size(); ++i) fits[i] |= ~plane[i];
    } else {
      for (size_t i = 0; i < fits.size(); ++i) fits[i] &= ~plane[i];
    }
  }
  for (size_t i = 0; i < fits.size(); ++i) mask[i] |= fits[i] & inside[i];
}

std::shared_ptr<const TextMask> TextMaskCache::Find(const TextSet& set, Spelling spelling,
                                                    TextCursor cursor, std::string_view salt,
                                                    int64_t& steps) const {
  const bool counts = set.max_length != kUnlimited;
  std::string key = absl::StrCat(cursor.Fingerprint(), " ", static_cast<int>(spelling), counts);
  if (!set.dfa->is_any_text()) {
    key.append(set.dfa->digest().begin(), set.dfa->digest().end()).append(salt);
  }
  if (std::shared_ptr<const TextMask> found = cache_.Find(key)) return found;
  Builder builder(vocabulary_, *set.dfa, spelling, counts);
  const auto mask = std::make_shared<const TextMask>(builder.Build(cursor));
  steps += builder.steps();
  cache_.Insert(std::move(key), mask, BytesOf(*mask));
  return mask;
}

}  // namespace nibble::grammar
