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
  explicit KvCache(CacheLayout layout) : layout_(std::move(layout)) {}

  // Replaces the memory with that many pages, whose contents are undefined. The old pages are freed
  // first, so the two need not fit together.
  absl::Status Allocate(Device& device, const ModelSpec& spec, int pages);

  const CacheLayout& layout() const { return layout_; }
  // One for each layer, without a step's tables. A recurrent layer's is empty.
  const std::vector<LayerCache>& layers() const { return layers_; }
  // Without a step's tables. It is empty if the model has no recurrent layers.
  States states() const;

 private:
  const CacheLayout layout_;
  int pages_ = 0;
  Array<std::byte> slabs_;  // [slabs][pages], as cache_layout.h draws it
  std::vector<LayerCache> layers_;
};

}  // namespace nibble
