// How a model's layers share one pool of pages.
//
// The cache is one allocation, cut into slabs. A page is the same range of every slab:
//
//              page 0     page 1     page 2     page 3
//   slab 0  | layer 0  | layer 5  | layer 0  |  state   | ...
//   slab 1  | layer 1  | layer 11 | layer 1  |  state   | ...
//   slab 2  | layer 2  | layer 17 | layer 2  |  state   | ...
//             group 0    group 1    group 0
//
// A cache group is up to one layer for each slab, all with the same window and size of token. A
// page holds some tokens of one sequence in every layer of one group. Pages have equal bytes, so
// any group can take any page. Where a token takes fewer bytes, a page holds more tokens, and the
// kernels see it as several consecutive pages of Device::page_tokens(). A model whose layers are
// all alike is one group, with a slab for each layer.
//
// The state of all recurrent layers fills a fixed number of the same pages: see StatePool.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "backend/capacity.h"
#include "backend/model/model_spec.h"
#include "backend/runtime/blocks/block.h"

namespace nibble {

struct CacheLayout {
  // Each group costs a page table for every row of a step, so their number is limited. Only a model
  // with more kinds of layer than this gets more.
  static constexpr int kMaxGroups = 8;

  struct Place {
    int group = 0, slab = 0;
    bool operator==(const Place&) const = default;
  };

  // Of the layouts within kMaxGroups, the one in which a sequence of `max_context` tokens takes the
  // least memory. A window that such a sequence never leaves counts as none.
  static CacheLayout Of(const ModelSpec& spec, int max_context, int page_tokens,
                        KvFormat format = KvFormat::kBf16);

  size_t SlabPageBytes() const;  // A page's part of one slab.
  size_t PageBytes() const { return SlabPageBytes() * slabs; }
  // Returns a Capacity that still lacks its pages and its costs.
  Capacity ToCapacity(const Limits& limits, bool deterministic) const;

  KvFormat format = KvFormat::kBf16;
  int page_tokens = 0;
  std::vector<CacheGroup> groups;
  std::vector<CacheShape> shapes;  // By layer, without pages. A recurrent layer's is empty.
  // The place of each layer. One that shares an earlier layer's KV cache has that layer's place,
  // and a recurrent one has none.
  std::vector<std::optional<Place>> layers;
  std::vector<int> first_cells;  // By layer: the cells of a state that earlier layers take.
  int state_pages = 0;
  int slabs = 0;
  size_t token_bytes = 0;  // A token's key and value in one layer whose page_scale is 1.
};

// Refuses a model whose heads a cache in that format cannot hold.
absl::Status CheckCacheFormat(const ModelSpec& spec, KvFormat format);

}  // namespace nibble
