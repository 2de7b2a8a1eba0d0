// The host's side of the attention kernels.
#pragma once

#include "kernels/cuda/attention/cache_layout.h"
#include "kernels/cuda/launch/queue.h"
#include "kernels/spec/attention.h"
#include "kernels/spec/rope_angle.h"

namespace nibble::cuda {

// The work between the QKV projection and attention, where the projection's epilogue cannot do it:
// an RMSNorm of each head, RoPE, and the append to the cache. The epilogue never holds a whole
// head, and writes only bf16.
struct HeadPreparation {
  // [tokens][pitch], or null if there is nothing to prepare. A token has its query heads, and then
  // `kv_parts` times kv_heads more.
  const Bf16* qkv;
  int pitch;
  // It is 2 for keys and values, 1 if the values are made from the keys' projections, and 0 if
  // another layer has appended both.
  int kv_parts;
  const float *query_weight, *key_weight;  // [head_dim]. Without norms both are null.
  bool norms_values;                       // Whether each value head gets a norm without weights.
  float eps;
  const int32_t *positions, *places;  // [tokens]. `places` is the slot mapping.
  const uint64_t* turns;              // The RoPE frequencies.
  // For M-RoPE, or null. Pair i then turns by grid_positions[token][pair_axes[i]].
  const int32_t *grid_positions, *pair_axes;
  int axes;
  float rope_magnitude;
  PositionFactor query_factor;
  // These are half of Rotation's rotary_dim and pairing_dim. Both are even, and head_dim is a
  // multiple of 2 * pair_distance.
  int turning_pairs, pair_distance;
  bool gated;  // Whether each query head in `qkv` is followed by its gate, which is skipped.
};

// The kernels' arguments. AttentionParams and AttentionBuffers describe most of them.
struct Attention {
  Bf16* q;  // Only a preparation writes it.
  Bf16* y;
  ScaledCache cache;
  const AttentionRow* rows;
  const int32_t* pages;
  int tokens, row_count, decode_rows, query_heads, window;
  float scale;
  HeadPreparation preparation;
  // Whether no kernel since the last upload has written `rows`, `pages`, or the cache before each
  // row's first position. See kernels/spec/early_read.h.
  bool history_readable_early;
  bool chained;  // Whether several decode rows may be of one sequence. See AttentionParams.
  int width;
  bool two_way;
  // Unless this is null, the output is multiplied by the sigmoid of gates. Head h of a token has
  // them at token * gate_pitch + h * gate_head_pitch.
  const Bf16* gates;
  int gate_pitch, gate_head_pitch;
  const float* sinks;        // [query_heads], or null.
  const int32_t* last_seen;  // [tokens], or null.
};

Attention AttentionOf(const AttentionParams& params, const AttentionBuffers& buffers);
// Refuses buffers that are not aligned for the kernels' 16-byte accesses.
absl::Status CheckAlignment(const AttentionBuffers& buffers);

// Whether decode attention over an FP8 cache has many work items for each SM, on a GPU with the
// shared memory to run several at once.
inline bool IsCrowded(const Attention& a, const GpuLimits& limits) {
  return a.cache.format == KvFormat::kFp8 && limits.takes_halves() &&
         a.decode_rows * a.cache.kv_heads > 4 * limits.sm_count;
}

// Launches whichever of the kernels below the rows need.
cudaError_t LaunchAttention(const Queue& queue, const Attention& attention);

cudaError_t LaunchHeadPreparation(const Queue& queue, const Attention& attention);
// This takes the decode rows, and does their preparation if there is one.
cudaError_t LaunchDecodeAttention(const Queue& queue, const Attention& attention);
// These take the other rows, which must have been prepared.
cudaError_t LaunchPrefillAttentionSm80(const Queue& queue, const Attention& attention);
cudaError_t LaunchPrefillAttentionSm90(const Queue& queue, const Attention& attention);

}  // namespace nibble::cuda
