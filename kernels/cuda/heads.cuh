#pragma once

#include "kernels/cuda/attention.h"
#include "kernels/cuda/formulas.cuh"

namespace nibble::cuda {

// One warp does the HeadPreparation of one head, counted over queries, keys and values.
__device__ inline void PrepareHead(const Attention& a, int token, int head) {
  constexpr int kPairs = kMaxPreparedDim / 2 / 32;  // for each lane
  const HeadPreparation& p = a.preparation;
  const int dim = a.cache.head_dim, half = dim / 2, cached_head = head - a.query_heads;
  const int place = p.places[token], position = p.positions[token];
  const size_t heads = a.query_heads + 2 * a.cache.kv_heads;
  const Bf16* from = p.qkv + (token * heads + head) * dim;
  const float* weight = cached_head < 0 ? p.query_weight : p.key_weight;

  float2 values[kPairs] = {}, weights[kPairs] = {};
  uint64_t turns[kPairs] = {};
  float squares = 0;
#pragma unroll
  for (int n = 0; n < kPairs; ++n) {
    const int i = 32 * n + LaneIndex();
    if (i >= half) continue;
    values[n] = {ToFloat(from[i]), ToFloat(from[half + i])};
    weights[n] = {weight[i], weight[half + i]};
    turns[n] = p.turns[i];
    squares += values[n].x * values[n].x + values[n].y * values[n].y;
  }
  const float scale = InverseRms(LaneSum(squares), dim, p.eps);
  if (cached_head >= 0 && place < 0) return;

  Bf16* to = cached_head < 0 ? a.q + (static_cast<size_t>(token) * a.query_heads + head) * dim
                             : a.cache.At(place, cached_head);
#pragma unroll
  for (int n = 0; n < kPairs; ++n) {
    const int i = 32 * n + LaneIndex();
    if (i >= half) continue;
    float2 pair = values[n];
    if (cached_head < a.cache.kv_heads) {
      pair = {pair.x * scale * weights[n].x, pair.y * scale * weights[n].y};
      Rotate(pair.x, pair.y, turns[n], position, p.rope_magnitude);
    }
    to[i] = ToBf16(pair.x);
    to[half + i] = ToBf16(pair.y);
  }
}

}  // namespace nibble::cuda
