#pragma once

#include <span>
#include <vector>

#include "backend/runtime/blocks/block.h"
#include "backend/runtime/cache/cache_layout.h"

namespace nibble {

// The device memory of the paged KV cache, which holds the recurrent states too. It knows where
// each layer's part is, but not who owns a page: that is the scheduler's business.
class KvCache {
 public:
  // `scales` are those of the first layers. A drafter's layers follow, and have none.
  KvCache(CacheLayout layout, std::vector<Array<float>> scales)
      : layout_(std::move(layout)), scales_(std::move(scales)) {}

  // Replaces the memory with that many pages, whose contents are undefined. The old pages are freed
  // first, so the two need not fit together.
  absl::Status Allocate(Device& device, int pages);

  const CacheLayout& layout() const { return layout_; }
  int pages() const { return pages_; }
  // One for each layer, with a pass's tables. `places` and `rows` have an equal part for each cache
  // group. A recurrent layer's entry is empty.
  std::vector<LayerCache> Layers(std::span<const int32_t> places,
                                 std::span<const AttentionRow> rows,
                                 std::span<const int32_t> pages) const;
  // Without a step's tables. It is empty if the model has no recurrent layers.
  States states() const;

 private:
  const CacheLayout layout_;
  const std::vector<Array<float>> scales_;
  int pages_ = 0;
  Array<std::byte> slabs_;  // [slabs][pages], as cache_layout.h draws it
  std::vector<LayerCache> layers_;
};

}  // namespace nibble
