#include "server/grammar/text/dfa.h"

#include <openssl/sha.h>

#include <numeric>
#include <set>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "server/text/utf8.h"

namespace nibble::grammar {
namespace {

constexpr int kStepsPerState = 12;

std::vector<Dfa::Edge> AnyCharacterTo(int32_t to) {
  return {{0, 0xD7FF, to}, {0xE000, kLastCodePoint, to}};
}

DfaPtr NoText() { return std::make_shared<Dfa>(std::vector<Dfa::State>()); }

// Searches breadth first, backwards from the accepting states. A state that is not found gets -1.
std::vector<int32_t> Distances(const std::vector<Dfa::State>& states) {
  std::vector<int32_t> ends(states.size() + 1);
  for (const Dfa::State& state : states) {
    for (const Dfa::Edge& edge : state.edges) ++ends[edge.to];
  }
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<int32_t> sources(ends.back()), distances(states.size(), -1), queue;
  for (size_t from = 0; from < states.size(); ++from) {
    for (const Dfa::Edge& edge : states[from].edges) sources[--ends[edge.to]] = from;
    if (!states[from].accepts) continue;
    distances[from] = 0;
    queue.push_back(from);
  }
  for (size_t i = 0; i < queue.size(); ++i) {
    for (int32_t j = ends[queue[i]]; j < ends[queue[i] + 1]; ++j) {
      if (distances[sources[j]] >= 0) continue;
      distances[sources[j]] = distances[queue[i]] + 1;
      queue.push_back(sources[j]);
    }
  }
  return distances;
}

}  // namespace

Dfa::Dfa(const std::vector<State>& states, bool is_list) : is_list_(is_list) {
  const std::vector<int32_t> distances = Distances(states);
  if (states.empty() || distances[0] < 0) return;
  std::vector<int32_t> numbers(states.size(), kDead);
  for (size_t i = 0; i < states.size(); ++i) {
    if (distances[i] < 0) continue;
    numbers[i] = distances_.size();
    distances_.push_back(distances[i]);
  }
  for (size_t i = 0; i < states.size(); ++i) {
    if (numbers[i] == kDead) continue;
    first_edges_.push_back(edges_.size());
    for (const auto& [first, last, to] : states[i].edges) {
      if (numbers[to] == kDead) continue;
      if (edges_.size() > first_edges_.back() && edges_.back().to == numbers[to] &&
          edges_.back().last + 1 == first) {
        edges_.back().last = last;
      } else {
        edges_.push_back({first, last, numbers[to]});
      }
    }
  }
  first_edges_.push_back(edges_.size());
  edges_.shrink_to_fit();
  if (is_list) return;

  is_any_text_ = size() == 1 && std::ranges::equal(edges_, AnyCharacterTo(0), [](Edge a, Edge b) {
                   return a.first == b.first && a.last == b.last;
                 });
  std::vector<uint32_t> words = {static_cast<uint32_t>(size())};
  words.insert(words.end(), distances_.begin(), distances_.end());
  words.insert(words.end(), first_edges_.begin(), first_edges_.end());
  for (const Edge& edge : edges_) {
    words.insert(words.end(), {edge.first, edge.last, static_cast<uint32_t>(edge.to)});
  }
  SHA256(reinterpret_cast<const uint8_t*>(words.data()), words.size() * 4, digest_.data());
}

const DfaPtr& Dfa::AnyText() {
  static const auto* const any =
      new DfaPtr(std::make_shared<Dfa>(std::vector<State>{{AnyCharacterTo(0), true}}));
  return *any;
}

DfaPtr Dfa::List(std::span<const std::string> texts, Budget& budget) {
  std::vector<State> trie(1);
  for (std::string_view rest : texts) {
    if (!budget.Spend(kStepsPerState * rest.size() / 2)) return NoText();
    int32_t state = 0;
    while (!rest.empty()) {
      const Utf8Character next = FirstCharacter(rest);
      rest.remove_prefix(next.bytes);
      // The texts are sorted, so only a state's last edge can be shared.
      if (trie[state].edges.empty() || trie[state].edges.back().first != next.code_point) {
        const int32_t added = trie.size();
        trie[state].edges.push_back({next.code_point, next.code_point, added});
        trie.emplace_back();
      }
      state = trie[state].edges.back().to;
    }
    trie[state].accepts = true;
  }
  return std::make_shared<Dfa>(trie, /*is_list=*/true);
}

DfaPtr Dfa::Lengths(int least, int most, Budget& budget) {
  const int last = std::max(least, most);
  if (!budget.Spend(int64_t{kStepsPerState} * last)) return NoText();
  std::vector<State> states(last + 1);
  for (int length = 0; length <= last; ++length) {
    states[length].accepts = length >= least && (most < 0 || length <= most);
    if (length < last || most < 0)
      states[length].edges = AnyCharacterTo(std::min(length + 1, last));
  }
  return std::make_shared<Dfa>(states);
}

DfaPtr Dfa::BytesWithout(std::span<const std::string> markers, Budget& budget) {
  // A state is the longest ending of the text that begins a marker.
  absl::flat_hash_map<std::string, int32_t> numbers = {{"", 0}};
  std::vector<std::string> endings = {""};
  std::set<uint8_t> used;
  for (const std::string& marker : markers) {
    if (marker.empty() || !budget.Spend(marker.size() * marker.size())) return NoText();
    used.insert(marker.begin(), marker.end());
    for (size_t length = 1; length < marker.size(); ++length) {
      if (numbers.emplace(marker.substr(0, length), endings.size()).second) {
        endings.push_back(marker.substr(0, length));
      }
    }
  }
  std::vector<State> states;
  for (const std::string& ending : endings) {
    if (!budget.Spend(256 + used.size() * (ending.size() + markers.size()))) return NoText();
    State& state = states.emplace_back(State{.accepts = true});
    for (char32_t byte = 0; byte < 256; ++byte) {
      std::string text = used.contains(byte) ? ending + static_cast<char>(byte) : "";
      if (std::ranges::any_of(markers, [&](const auto& end) { return text.ends_with(end); })) {
        continue;
      }
      while (!numbers.contains(text)) text.erase(0, 1);
      state.edges.push_back({byte, byte, numbers[text]});
    }
  }
  return std::make_shared<Dfa>(states);
}

DfaPtr Dfa::Combine(Operation operation, const DfaPtr& a, const DfaPtr& b, Budget& budget) {
  if (operation == Operation::kIntersection) {
    if (a == b || b->is_any_text()) return a;
    if (a->is_any_text()) return b;
  }
  const auto holds = [operation](bool in_a, bool in_b) {
    if (operation == Operation::kUnion) return in_a || in_b;
    return in_a && in_b == (operation == Operation::kIntersection);
  };
  // This is the product construction, in which either side of a pair may be dead.
  using Pair = std::pair<int32_t, int32_t>;
  std::vector<Pair> pairs = {{a->empty() ? kDead : 0, b->empty() ? kDead : 0}};
  absl::flat_hash_map<Pair, int32_t> numbers = {{pairs[0], 0}};
  std::vector<State> states;
  while (states.size() < pairs.size()) {
    const auto [x, y] = pairs[states.size()];
    std::span<const Edge> left, right;
    if (x != kDead) left = a->edges(x);
    if (y != kDead) right = b->edges(y);
    if (!budget.Spend(kStepsPerState + 4 * (left.size() + right.size()))) return NoText();
    State& state = states.emplace_back();
    state.accepts = holds(x != kDead && a->accepts(x), y != kDead && b->accepts(y));
    for (char32_t first = 0, last = 0; !left.empty() || !right.empty(); first = last + 1) {
      last = kLastCodePoint;
      const auto target = [&](std::span<const Edge> edges) {
        if (edges.empty()) return kDead;
        const bool inside = edges[0].first <= first;
        last = std::min<char32_t>(last, inside ? edges[0].last : edges[0].first - 1);
        return inside ? edges[0].to : kDead;
      };
      const Pair to{target(left), target(right)};
      if (!left.empty() && left[0].last == last) left = left.subspan(1);
      if (!right.empty() && right[0].last == last) right = right.subspan(1);
      const bool in_a = to.first != kDead, in_b = to.second != kDead;
      if (!holds(in_a, in_b) && !holds(in_a, false)) continue;
      const auto [entry, is_new] = numbers.emplace(to, pairs.size());
      if (is_new) pairs.push_back(to);
      state.edges.push_back({first, last, entry->second});
    }
  }
  return std::make_shared<Dfa>(states);
}

bool Dfa::Matches(std::string_view text) const {
  int32_t state = empty() ? kDead : 0;
  while (state != kDead && !text.empty()) {
    const Utf8Character next = FirstCharacter(text);
    if (next.state != Utf8Character::kValid) return false;
    state = Next(state, next.code_point);
    text.remove_prefix(next.bytes);
  }
  return state != kDead && accepts(state);
}

}  // namespace nibble::grammar
