#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/grammar/budget.h"
#include "server/grammar/text/char_set.h"

namespace nibble::grammar {

class Dfa;
using DfaPtr = std::shared_ptr<const Dfa>;

// A deterministic finite automaton over code points. It starts in state 0, and every state leads to
// an accepting one, so a text that has a state can be finished. It never changes.
class Dfa {
 public:
  static constexpr int32_t kDead = -1;

  struct Edge {
    char32_t first, last;
    int32_t to;
  };
  struct State {
    std::vector<Edge> edges;  // They are sorted, and do not overlap.
    bool accepts = false;
  };
  enum class Operation { kIntersection, kUnion, kDifference };

  // Drops the states that lead to no accepting one.
  explicit Dfa(const std::vector<State>& states, bool is_list = false);

  static const DfaPtr& AnyText();
  // `texts` are sorted, and valid UTF-8.
  static DfaPtr List(std::span<const std::string> texts, Budget& budget);
  // The texts whose number of characters is from `least` to `most`. A negative `most` is no limit.
  static DfaPtr Lengths(int least, int most, Budget& budget);
  // The texts that contain none of `markers`. Unlike the others, this automaton reads bytes.
  static DfaPtr BytesWithout(std::span<const std::string> markers, Budget& budget);
  static DfaPtr Combine(Operation operation, const DfaPtr& a, const DfaPtr& b, Budget& budget);

  int size() const { return distances_.size(); }
  bool empty() const { return distances_.empty(); }
  bool is_any_text() const { return is_any_text_; }
  // Whether List made it. Few tokens fit such an automaton, so its masks are not worth caching.
  bool is_list() const { return is_list_; }
  // A SHA-256 of the automaton, by which formats share masks. A list has none.
  const std::array<uint8_t, 32>& digest() const { return digest_; }
  size_t bytes() const { return sizeof(Dfa) + edges_.size() * sizeof(Edge) + size() * 8; }

  // The fewest characters that lead from a state to an accepting one.
  int distance(int32_t state) const { return distances_[state]; }
  bool accepts(int32_t state) const { return distances_[state] == 0; }
  std::span<const Edge> edges(int32_t state) const {
    return {edges_.data() + first_edges_[state], edges_.data() + first_edges_[state + 1]};
  }
  // The edges of a state that read a character of `range`.
  std::span<const Edge> edges(int32_t state, CharRange range) const {
    const std::span<const Edge> all = edges(state);
    return {std::ranges::lower_bound(all, range.first, {}, &Edge::last),
            std::ranges::upper_bound(all, range.last, {}, &Edge::first)};
  }

  int32_t Next(int32_t state, char32_t character) const {
    const std::span<const Edge> all = edges(state);
    const auto edge = std::ranges::lower_bound(all, character, {}, &Edge::last);
    return edge != all.end() && edge->first <= character ? edge->to : kDead;
  }
  bool Matches(std::string_view text) const;

 private:
  std::vector<Edge> edges_;
  std::vector<int32_t> first_edges_;  // This has an entry for each state, and one for the end.
  std::vector<int32_t> distances_;
  std::array<uint8_t, 32> digest_ = {};
  bool is_list_;
  bool is_any_text_ = false;
};

}  // namespace nibble::grammar
