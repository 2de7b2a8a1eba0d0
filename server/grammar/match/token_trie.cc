#include "server/grammar/match/token_trie.h"

#include <algorithm>

namespace nibble::grammar {

TokenTrie::TokenTrie(std::vector<Entry> entries) {
  std::ranges::sort(entries);
  values_.reserve(entries.size());
  for (const Entry& entry : entries) values_.push_back(entry.second);
  nodes_.push_back({.end = static_cast<uint32_t>(entries.size())});
  // Nodes are laid out depth first, which is the order in which walks visit them.
  std::vector<std::pair<uint32_t, size_t>> pending = {{0, 0}};  // Each is a node and its depth.
  while (!pending.empty()) {
    const auto [index, depth] = pending.back();
    pending.pop_back();
    Node node = nodes_[index];
    uint32_t next = node.first;
    while (next < node.end && entries[next].first.size() == depth) ++next;
    node.own_end = next;
    node.first_child = nodes_.size();
    for (; next < node.end; ++node.child_count) {
      const uint32_t first = next;
      const char byte = entries[first].first[depth];
      while (next < node.end && entries[next].first[depth] == byte) ++next;
      nodes_.push_back({.first = first, .end = next, .byte = static_cast<uint8_t>(byte)});
    }
    for (int i = node.child_count; i-- > 0;) pending.emplace_back(node.first_child + i, depth + 1);
    nodes_[index] = node;
  }
  nodes_.shrink_to_fit();
}

}  // namespace nibble::grammar
