#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

namespace nibble::grammar {

// A trie of byte strings, each with a value. A node's children are adjacent, so that a walk can
// refuse most of them with few cache misses.
class TokenTrie {
 public:
  using Entry = std::pair<std::string_view, int32_t>;

  struct Node {
    uint32_t first_child = 0;
    // In the order of their strings, a node's own values and then its descendants' are adjacent.
    uint32_t first = 0, own_end = 0, end = 0;
    uint16_t child_count = 0;
    uint8_t byte = 0;
  };

  explicit TokenTrie(std::vector<Entry> entries = {});

  const Node& root() const { return nodes_[0]; }
  std::span<const Node> children(const Node& node) const {
    return {nodes_.data() + node.first_child, node.child_count};
  }
  std::span<const int32_t> values(const Node& node) const {
    return {values_.data() + node.first, node.own_end - node.first};
  }
  std::span<const int32_t> values_below(const Node& node) const {
    return {values_.data() + node.first, node.end - node.first};
  }
  size_t bytes() const { return nodes_.capacity() * sizeof(Node) + values_.capacity() * 4; }

 private:
  std::vector<Node> nodes_;
  std::vector<int32_t> values_;
};

}  // namespace nibble::grammar
