#include "backend/runtime/cache/cache_layout.h"

#include <algorithm>
#include <numeric>

#include "base/math.h"

namespace nibble {
namespace {

// The layers with one window and one size of token, which can share a cache group.
struct Kind {
  int window;
  size_t token_bytes;
  std::vector<int> layers;
};

std::vector<Kind> KindsOf(const ModelSpec& spec, int max_context, KvFormat format) {
  std::vector<Kind> kinds;
  for (int layer = 0; layer < std::ssize(spec.layers); ++layer) {
    if (!spec.layers[layer].has_attention()) continue;
    const AttentionLayerSpec& attention = spec.layers[layer].attention();
    if (attention.cache_layer) continue;
    const int window = attention.window < max_context ? attention.window : 0;
    const size_t bytes = 2 * BytesOf(format) * attention.kv_heads * attention.head_dim;
    auto kind = std::ranges::find_if(kinds, [&](const Kind& other) {
      return other.window == window && other.token_bytes == bytes;
    });
    if (kind == kinds.end()) kind = kinds.insert(kind, {window, bytes});
    kind->layers.push_back(layer);
  }
  return kinds;
}

// Chooses the number of slabs with which the longest sequence takes the least memory. A kind's last
// group leaves slabs unused, unless their number divides that of its layers.
int ChooseSlabs(const std::vector<Kind>& kinds, int max_context) {
  int most = 0;
  for (const Kind& kind : kinds) most = std::max<int>(most, kind.layers.size());
  int best = most;
  double least_bytes = 0;
  for (int slabs = most; slabs > 0; --slabs) {
    int groups = 0;
    double bytes = 0;
    for (const Kind& kind : kinds) {
      const int count = CeilDiv<int>(kind.layers.size(), slabs);
      const double tokens = kind.window == 0 ? max_context : kind.window;
      groups += count;
      bytes += tokens * static_cast<double>(kind.token_bytes * count * slabs);
    }
    if (slabs == most || (groups <= CacheLayout::kMaxGroups && bytes < least_bytes)) {
      best = slabs;
      least_bytes = bytes;
    }
  }
  return best;
}

// Lengthens the pages until a page's part of one slab holds a cell of a recurrent state, and counts
// the pages of a whole state.
void PlaceStates(const ModelSpec& spec, CacheLayout& layout) {
  int cells = 0;
  size_t cell_bytes = 0;
  for (const LayerSpec& layer : spec.layers) {
    layout.first_cells.push_back(cells);
    if (!layer.has_recurrence()) continue;
    cells += layer.recurrence().heads.cells();
    cell_bytes = layer.recurrence().heads.cell_bytes();
  }
  if (cells == 0) return;
  layout.token_bytes *= CeilDiv(cell_bytes, layout.SlabPageBytes());
  const auto cells_in_slab_page = static_cast<int>(layout.SlabPageBytes() / cell_bytes);
  layout.state_pages = CeilDiv(cells, cells_in_slab_page * layout.slabs);
}

}  // namespace

CacheLayout CacheLayout::Of(const ModelSpec& spec, int max_context, int page_tokens,
                            KvFormat format) {
  const std::vector<Kind> kinds = KindsOf(spec, max_context, format);
  CacheLayout layout{.format = format,
                     .page_tokens = page_tokens,
                     .shapes = std::vector<CacheShape>(spec.layers.size()),
                     .layers = std::vector<std::optional<Place>>(spec.layers.size()),
                     .slabs = ChooseSlabs(kinds, max_context),
                     .token_bytes = 1};
  for (const Kind& kind : kinds) {
    layout.token_bytes = std::lcm(layout.token_bytes, kind.token_bytes);
  }
  PlaceStates(spec, layout);
  for (const Kind& kind : kinds) {
    const auto page_scale = static_cast<int>(layout.token_bytes / kind.token_bytes);
    for (int i = 0; i < std::ssize(kind.layers); ++i) {
      const int slab = i % layout.slabs;
      if (slab == 0) layout.groups.push_back({kind.window, page_scale, /*attention_share=*/0});
      layout.layers[kind.layers[i]] = {static_cast<int>(layout.groups.size()) - 1, slab};
    }
  }

  double all_work = 0;
  for (size_t layer = 0; layer < spec.layers.size(); ++layer) {
    if (!spec.layers[layer].has_attention()) continue;
    const AttentionLayerSpec& attention = spec.layers[layer].attention();
    if (attention.cache_layer) layout.layers[layer] = layout.layers[*attention.cache_layer];
    layout.shapes[layer] = {0, page_tokens, attention.kv_heads, attention.head_dim, format};
    const double work = static_cast<double>(attention.query_heads) * attention.head_dim;
    layout.groups[layout.layers[layer]->group].attention_share += work;
    all_work += work;
  }
  for (CacheGroup& group : layout.groups) group.attention_share /= all_work;
  return layout;
}

size_t CacheLayout::SlabPageBytes() const { return token_bytes * page_tokens; }

Capacity CacheLayout::ToCapacity(const Limits& limits, bool deterministic) const {
  return {.page_tokens = page_tokens,
          .slots = limits.slots,
          .max_context = limits.max_context,
          .max_batch_tokens = limits.max_batch_tokens,
          .groups = groups,
          .deterministic = deterministic,
          .adapters = limits.adapters,
          .state_pages = state_pages,
          .state_chunk = state_pages > 0 ? kRecurrenceChunk : 1,
          .draft_positions = limits.draft_positions};
}

absl::Status CheckCacheFormat(const ModelSpec& spec, KvFormat format) {
  if (format != KvFormat::kFp8) return absl::OkStatus();
  for (const LayerSpec& layer : spec.layers) {
    if (!layer.has_attention() || layer.attention().head_dim % 16 == 0) continue;
    return Invalid("--kv-cache-type fp8 needs a head_dim that is a multiple of 16, but that of ",
                   layer.attention().query.weight.name, " is ", layer.attention().head_dim,
                   "; use --kv-cache-type bf16");
  }
  return absl::OkStatus();
}

}  // namespace nibble
