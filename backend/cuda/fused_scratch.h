#pragma once

#include <algorithm>

#include "backend/cuda/fusable.h"
#include "backend/runtime/blocks/allocator.h"
#include "backend/runtime/blocks/block.h"
#include "base/overloaded.h"
#include "kernels/cuda/weights/tiles.h"

namespace nibble {

// Scratch that only fused blocks need.
struct FusedScratch {
  // Whether the model can have fused blocks at all.
  static bool Suits(const ModelSpec& spec) { return spec.hidden_size % cuda::kTileColumns == 0; }

  absl::Status Allocate(Allocator& allocate, const ModelSpec& spec, const Limits& limits) {
    const size_t tokens = limits.max_batch_tokens;
    size_t qkv_width = 0, widest = spec.hidden_size, norms = 1;
    kv_format = limits.kv_format;
    const Overloaded make_room{
        [&](const AttentionLayerSpec& a) {
          const size_t width =
              (a.gate ? 2 : 1) * a.query.weight.rows + size_t{2} * a.kv_heads * a.head_dim;
          if (NeedsPreparation(a, limits.kv_format)) qkv_width = std::max(qkv_width, width);
          widest = std::max(widest, width);
        },
        [&](const RecurrenceLayerSpec& r) {
          const size_t width = r.heads.channels() + r.heads.value_width() + 2 * r.heads.value_heads;
          qkv_width = std::max(qkv_width, width);
          widest = std::max(widest, width);
        }};
    for (const LayerSpec& layer : spec.layers) {
      std::visit(make_room, layer.mixer);
      norms = std::max(norms, FeedForwardNorms(layer).size());
      if (layer.feed_forward) widest = std::max(widest, size_t{2} * layer.feed_forward->width);
    }
    RETURN_IF_ERROR(allocate(scaled, norms * tokens * spec.hidden_size));
    RETURN_IF_ERROR(allocate(squares, tokens * spec.hidden_size / cuda::kTileRows));
    RETURN_IF_ERROR(allocate(qkv, tokens * qkv_width));
    return allocate(terms, limits.adapters > 0 ? tokens * widest : 0);
  }

  KvFormat kv_format = KvFormat::kBf16;
  Array<Bf16> scaled;  // [the block's norms][tokens][hidden_size]
  Array<float> squares;
  Array<Bf16> qkv;    // For layers whose heads need preparation, and recurrent ones.
  Array<Bf16> terms;  // Adapters' part of a projection.
};

}  // namespace nibble
