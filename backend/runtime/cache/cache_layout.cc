#include "backend/runtime/cache/cache_layout.h"

#include <algorithm>
#include <numeric>

#include "base/float16.h"
#include "base/math.h"

namespace nibble {
namespace {

// Layers that can be in one group.
struct Kind {
  int window;
  size_t token_elements;
  std::vector<int> layers;
};

std::vector<Kind> KindsOf(const ModelSpec& spec, int max_context) {
  std::vector<Kind> kinds;
  for (int layer = 0; layer < std::ssize(spec.layers); ++layer) {
    const AttentionLayerSpec& attention = spec.layers[layer].attention;
    if (spec.layers[layer].recurrence || attention.cache_layer) continue;
    const int window = attention.window < max_context ? attention.window : 0;
    const size_t elements = size_t{2} * attention.kv_heads * attention.head_dim;
    auto kind = std::ranges::find_if(kinds, [&](const Kind& other) {
      return other.window == window && other.token_elements == elements;
    });
    if (kind == kinds.end()) kind = kinds.insert(kind, {window, elements});
    kind->layers.push_back(layer);
  }
  return kinds;
}

// A kind's last group leaves slabs unused, unless their number divides that of its layers.
int ChooseSlabs(const std::vector<Kind>& kinds, int max_context) {
  int most = 0;
  for (const Kind& kind : kinds) most = std::max<int>(most, kind.layers.size());
  int best = most;
  double least_elements = 0;
  for (int slabs = most; slabs > 0; --slabs) {
    int groups = 0;
    double elements = 0;
    for (const Kind& kind : kinds) {
      const int count = CeilDiv<int>(kind.layers.size(), slabs);
      const double tokens = kind.window == 0 ? max_context : kind.window;
      groups += count;
      elements += tokens * static_cast<double>(kind.token_elements * count * slabs);
    }
    if (slabs == most || (groups <= CacheLayout::kMaxGroups && elements < least_elements)) {
      best = slabs;
      least_elements = elements;
    }
  }
  return best;
}

// Lengthens the pages until a piece holds a cell, and counts those of a state.
void PlaceStates(const ModelSpec& spec, CacheLayout& layout) {
  int cells = 0;
  size_t cell_bytes = 0;
  for (const LayerSpec& layer : spec.layers) {
    layout.first_cells.push_back(cells);
    if (!layer.recurrence) continue;
    cells += layer.recurrence->heads.cells();
    cell_bytes = layer.recurrence->heads.cell_bytes();
  }
  if (cells == 0) return;
  layout.token_elements *= CeilDiv(cell_bytes, layout.PieceBytes());
  const auto cells_in_piece = static_cast<int>(layout.PieceBytes() / cell_bytes);
  layout.state_pages = CeilDiv(cells, cells_in_piece * layout.slabs);
}

}  // namespace

CacheLayout CacheLayout::Of(const ModelSpec& spec, int max_context, int page_tokens) {
  const std::vector<Kind> kinds = KindsOf(spec, max_context);
  CacheLayout layout{.page_tokens = page_tokens,
                     .layers = std::vector<std::optional<Place>>(spec.layers.size()),
                     .slabs = ChooseSlabs(kinds, max_context),
                     .token_elements = 1};
  for (const Kind& kind : kinds) {
    layout.token_elements = std::lcm(layout.token_elements, kind.token_elements);
  }
  PlaceStates(spec, layout);
  for (const Kind& kind : kinds) {
    const auto page_scale = static_cast<int>(layout.token_elements / kind.token_elements);
    for (int i = 0; i < std::ssize(kind.layers); ++i) {
      const int slab = i % layout.slabs;
      if (slab == 0) layout.groups.push_back({kind.window, page_scale, /*attention_share=*/0});
      layout.layers[kind.layers[i]] = {static_cast<int>(layout.groups.size()) - 1, slab};
    }
  }

  double all_work = 0;
  for (size_t layer = 0; layer < spec.layers.size(); ++layer) {
    if (spec.layers[layer].recurrence) continue;
    const AttentionLayerSpec& attention = spec.layers[layer].attention;
    if (attention.cache_layer) layout.layers[layer] = layout.layers[*attention.cache_layer];
    const double work = static_cast<double>(attention.query_heads) * attention.head_dim;
    layout.groups[layout.layers[layer]->group].attention_share += work;
    all_work += work;
  }
  for (CacheGroup& group : layout.groups) group.attention_share /= all_work;
  return layout;
}

size_t CacheLayout::PieceBytes() const { return token_elements * page_tokens * sizeof(Bf16); }

Capacity CacheLayout::ToCapacity(const Limits& limits, bool deterministic) const {
  return {.page_tokens = page_tokens,
          .slots = limits.slots,
          .max_context = limits.max_context,
          .max_batch_tokens = limits.max_batch_tokens,
          .groups = groups,
          .deterministic = deterministic,
          .adapters = limits.adapters,
          .state_pages = state_pages,
          .state_chunk = state_pages > 0 ? kRecurrenceChunk : 1};
}

}  // namespace nibble
