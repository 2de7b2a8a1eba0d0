#include "backend/runtime/cache/kv_cache.h"

namespace nibble {

absl::Status KvCache::Allocate(Device& device, int pages) {
  layers_.assign(layout_.layers.size(), {});
  slabs_ = {};
  pages_ = pages;
  const size_t slab_bytes = layout_.SlabPageBytes() * pages;
  ASSIGN_OR_RETURN(slabs_, device.Allocate<std::byte>(slab_bytes * layout_.slabs));
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    if (!layout_.layers[layer]) continue;
    const auto [group, slab] = *layout_.layers[layer];
    CacheShape shape = layout_.shapes[layer];
    shape.pages = pages * layout_.groups[group].page_scale;
    RETURN_IF_ERROR(shape.Validate());
    layers_[layer] = {shape, slabs_.span().subspan(slab * slab_bytes, slab_bytes)};
    if (layer < scales_.size()) layers_[layer].scales = scales_[layer].span();
  }
  return absl::OkStatus();
}

std::vector<LayerCache> KvCache::Layers(std::span<const int32_t> places,
                                        std::span<const AttentionRow> rows,
                                        std::span<const int32_t> pages) const {
  const size_t tokens = places.size() / layout_.groups.size(),
               row_count = rows.size() / layout_.groups.size();
  std::vector<LayerCache> layers = layers_;
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    if (!layout_.layers[layer]) continue;
    const size_t group = layout_.layers[layer]->group;
    layers[layer].places = places.subspan(group * tokens, tokens);
    layers[layer].rows = rows.subspan(group * row_count, row_count);
    layers[layer].pages = pages;
  }
  return layers;
}

States KvCache::states() const {
  if (layout_.state_pages == 0) return {};
  return {.pool = {layout_.slabs, pages_, static_cast<int>(layout_.SlabPageBytes())},
          .data = slabs_.span(),
          .first_cells = layout_.first_cells};
}

}  // namespace nibble
