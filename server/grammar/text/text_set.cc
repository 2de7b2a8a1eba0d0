#include "server/grammar/text/text_set.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "server/text/utf8.h"

namespace nibble::grammar {

Excluded Excluded::After(std::string_view bytes) const {
  if (texts.empty() || bytes.empty()) return *this;
  const auto next_bytes = [&](std::string_view text) { return text.substr(offset, bytes.size()); };
  const auto kept = std::ranges::equal_range(texts, bytes, {}, next_bytes);
  return {{kept.begin(), kept.end()}, offset + bytes.size()};
}

TextSet TextSet::Of(DfaPtr dfa, int min_length, int max_length, Budget& budget) {
  if (dfa->is_any_text() || dfa->empty() || min_length > max_length) {
    return {std::move(dfa), min_length, max_length};
  }
  if (dfa->distance(0) < min_length) {
    const DfaPtr long_enough = Dfa::Lengths(min_length, -1, budget);
    dfa = Dfa::Combine(Dfa::Operation::kIntersection, dfa, long_enough, budget);
  }
  return {std::move(dfa), 0, max_length};
}

bool TextSet::Contains(std::string_view text) const {
  const auto length = std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
  return length >= min_length && length <= max_length && dfa->Matches(text);
}

int64_t TextSet::Count(Budget& budget) const {
  if (empty()) return 0;
  int64_t total = 0;
  std::map<int32_t, int64_t> paths = {{0, 1}};  // This counts the texts that end in each state.
  for (int length = 0; !paths.empty(); ++length) {
    // A path with more characters than there are states has gone round a cycle.
    if (max_length == kUnlimited && length > dfa->size()) return kMany;
    std::map<int32_t, int64_t> longer;
    for (const auto& [state, count] : paths) {
      if (CanEnd(state, length, {})) total += count;
      if (std::max(total, count) >= kMany) return kMany;
      if (!budget.Spend(4 + 4 * dfa->edges(state).size())) return kMany;
      for (const auto& [first, last, to] : dfa->edges(state)) {
        if (CanFinish(to, length + 1, {})) longer[to] += count * (last - first + 1);
      }
    }
    paths = std::move(longer);
  }
  return total;
}

bool TextSet::CanFinish(int32_t state, int length, const Excluded& excluded) const {
  if (dfa->distance(state) > max_length - length) return false;
  return excluded.texts.empty() || CanEnd(state, length, excluded) ||
         CanFinishWith({0, kLastCodePoint}, state, length, excluded);
}

bool TextSet::CanFinishWith(CharRange range, int32_t state, int length,
                            const Excluded& excluded) const {
  if (excluded.texts.empty()) {
    return std::ranges::any_of(dfa->edges(state, range), [&](const Dfa::Edge& edge) {
      return CanFinish(edge.to, length + 1, {});
    });
  }
  // The search follows excluded texts only, and ends with the first character that leaves them.
  struct Place {
    int32_t state;
    int length;
    Excluded excluded;
  };
  std::vector<Place> pending;
  for (Place place{state, length, excluded};; range = {0, kLastCodePoint}) {
    for (const auto& [first, last, to] : dfa->edges(place.state, range)) {
      if (!CanFinish(to, place.length + 1, {})) continue;
      for (char32_t c = std::max(first, range.first); c <= std::min(last, range.last); ++c) {
        std::string bytes;
        AppendCharacter(c, bytes);
        const Excluded left = place.excluded.After(bytes);
        if (left.texts.empty() || CanEnd(to, place.length + 1, left)) return true;
        pending.push_back({to, place.length + 1, left});
      }
    }
    if (pending.empty()) return false;
    place = pending.back();
    pending.pop_back();
  }
}

}  // namespace nibble::grammar
