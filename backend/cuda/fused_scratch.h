#pragma once

#include <algorithm>

#include "backend/runtime/blocks/allocator.h"
#include "backend/runtime/blocks/block.h"
#include "kernels/cuda/weights/tiles.h"

namespace nibble {

// Scratch that only fused blocks need.
struct FusedScratch {
  absl::Status Allocate(Allocator& allocate, const ModelSpec& spec, const Limits& limits) {
    const size_t tokens = limits.max_batch_tokens;
    size_t qkv_width = 0, widest = spec.hidden_size;
    for (const LayerSpec& layer : spec.layers) {
      const AttentionLayerSpec& a = layer.attention;
      size_t heads = a.query.weight.rows + size_t{2} * a.kv_heads * a.head_dim;
      if (layer.recurrence) {
        const RecurrentHeads& r = layer.recurrence->heads;
        heads = r.channels() + r.value_width() + 2 * r.value_heads;
      }
      if (a.query_norm || layer.recurrence) qkv_width = std::max(qkv_width, heads);
      widest = std::max({widest, heads, size_t{2} * layer.feed_forward.width});
    }
    RETURN_IF_ERROR(allocate(scaled, tokens * spec.hidden_size));
    RETURN_IF_ERROR(allocate(squares, tokens * spec.hidden_size / cuda::kTileRows));
    RETURN_IF_ERROR(allocate(qkv, tokens * qkv_width));
    return allocate(terms, limits.adapters > 0 ? tokens * widest : 0);
  }

  Array<Bf16> scaled;
  Array<float> squares;
  Array<Bf16> qkv;    // For layers with per-head norms, and recurrent ones.
  Array<Bf16> terms;  // Adapters' part of a projection.
};

}  // namespace nibble
