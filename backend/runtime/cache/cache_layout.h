// How a model's layers share one pool of pages.
//
// The cache is a number of slabs, and a page is the same range of each. A group is up to that many
// layers of one shape and window, each in a slab of its own. Where a token takes fewer bytes, a
// page holds more tokens; the kernels see it as several consecutive pages of Device::page_tokens().
// A model whose layers are all alike is one group, with a slab for each layer.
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
  // Each group costs a step a page table for every row. Only layers of more kinds get more groups.
  static constexpr int kMaxGroups = 8;

  struct Place {
    int group = 0, slab = 0;
    bool operator==(const Place&) const = default;
  };

  // Of the layouts within kMaxGroups, the one in which a sequence of `max_context` tokens takes the
  // least memory. A window that such a sequence never leaves counts as none.
  static CacheLayout Of(const ModelSpec& spec, int max_context, int page_tokens);

  size_t PieceBytes() const;  // Of a page in one slab.
  size_t PageBytes() const { return PieceBytes() * slabs; }
  // Without pages and costs.
  Capacity ToCapacity(const Limits& limits, bool deterministic) const;

  int page_tokens = 0;
  std::vector<CacheGroup> groups;
  // One that uses an earlier layer's cache has that layer's place, and a recurrent one has none.
  std::vector<std::optional<Place>> layers;
  std::vector<int> first_cells;  // By layer: the cells of a state that earlier layers take.
  int state_pages = 0;
  int slabs = 0;
  size_t token_elements = 0;  // In one slab, at a page_scale of 1: keys and values.
};

}  // namespace nibble
