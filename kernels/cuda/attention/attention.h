#pragma once

#include "kernels/cuda/attention/cache_layout.h"
#include "kernels/cuda/launch/queue.h"
#include "kernels/spec/attention.h"

namespace nibble::cuda {

inline constexpr int kMaxPreparedDim = 256, kMaxWgmmaDim = 128;

// A per-head RMSNorm of queries and keys, RoPE, and the append to the cache: the
// work that a projection's epilogue cannot do, since it never holds a whole head.
struct HeadPreparation {
  const Bf16* qkv;  // [tokens][query heads, key heads, value heads][head_dim]; null for none
  const float *query_weight, *key_weight;
  float eps;
  const int32_t *positions, *places;
  const uint64_t* turns;
  float rope_magnitude;
  // The first so many pairs turn, and partners lie that far apart. Both are even, and a head is a
  // whole number of twice the latter.
  int turning_pairs, pair_distance;
  bool gated;  // In `qkv` each query head is followed by its gate, which is passed over.
};

// As AttentionParams and AttentionBuffers.
struct Attention {
  Bf16* q;  // Written only by a preparation.
  Bf16* y;
  CacheView cache;
  const AttentionRow* rows;
  const int32_t* pages;
  int tokens, row_count, decode_rows, query_heads, window;
  float scale;
  HeadPreparation preparation;
  // `rows`, `pages` and the cache's earlier positions were written before the last copy in the
  // queue, so they may be read while the kernel before still runs.
  bool history_readable_early;
  bool chained;
};

Attention AttentionOf(const AttentionParams& params, const AttentionBuffers& buffers);
// The kernels move several elements at a time.
absl::Status CheckAlignment(const AttentionBuffers& buffers);

// Of the decode rows, and of the others. Only the first can do the preparation.
cudaError_t LaunchDecodeAttention(const Queue& queue, const Attention& attention);
cudaError_t LaunchPrefillAttention(const Queue& queue, const Attention& attention);
cudaError_t LaunchWgmmaAttention(const Queue& queue, const Attention& attention);

cudaError_t LaunchHeadPreparation(const Queue& queue, const Attention& attention);

// Whichever of those the rows need.
cudaError_t LaunchAttention(const Queue& queue, const Attention& attention);

}  // namespace nibble::cuda
