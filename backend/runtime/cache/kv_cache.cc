#include "backend/runtime/cache/kv_cache.h"

namespace nibble {

absl::Status KvCache::Allocate(Device& device, const ModelSpec& spec, int pages) {
  layers_.assign(layout_.layers.size(), {});
  slabs_ = {};
  pages_ = pages;
  const size_t slab_bytes = layout_.SlabPageBytes() * pages;
  ASSIGN_OR_RETURN(slabs_, device.Allocate<std::byte>(slab_bytes * layout_.slabs));
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    if (!layout_.layers[layer]) continue;
    const AttentionLayerSpec& attention = spec.layers[layer].attention();
    const auto [group, slab] = *layout_.layers[layer];
    const CacheShape shape{pages * layout_.groups[group].page_scale, layout_.page_tokens,
                           attention.kv_heads, attention.head_dim, layout_.format};
    RETURN_IF_ERROR(shape.Validate());
    layers_[layer] = {shape, slabs_.span().subspan(slab * slab_bytes, slab_bytes)};
  }
  return absl::OkStatus();
}

States KvCache::states() const {
  if (layout_.state_pages == 0) return {};
  return {.pool = {layout_.slabs, pages_, static_cast<int>(layout_.SlabPageBytes())},
          .data = slabs_.span(),
          .first_cells = layout_.first_cells};
}

}  // namespace nibble
