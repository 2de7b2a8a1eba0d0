#pragma once

#include "kernels/cuda/attention.h"
#include "kernels/cuda/formulas.cuh"

namespace nibble::cuda {

// One warp's HeadPreparation of one head, counted over queries, keys and values. The constructor
// only loads, so that the loads of several heads can travel together.
template <int kDim = kMaxPreparedDim>
class HeadPreparer {
 public:
  __device__ HeadPreparer(const Attention& a, int token, int head)
      : a_(a), token_(token), head_(head) {
    const HeadPreparation& p = a.preparation;
    const int half = a.cache.head_dim / 2;
    const size_t heads = a.query_heads + 2 * a.cache.kv_heads;
    const Bf16* from = p.qkv + (token * heads + head) * a.cache.head_dim;
    const float* weight = head < a.query_heads ? p.query_weight : p.key_weight;
    place_ = p.places[token];
    position_ = p.positions[token];
#pragma unroll
    for (int n = 0; n < kPairs; ++n) {
      const int i = min(32 * n + LaneIndex(), half - 1);
      firsts_[n] = from[i];
      seconds_[n] = from[half + i];
      weights_[n] = {weight[i], weight[half + i]};
      turns_[n] = p.turns[i];
    }
  }

  // Brings what no kernel writes into L2.
  __device__ static void Prefetch(const Attention& a) {
    const HeadPreparation& p = a.preparation;
    if (8 * threadIdx.x >= a.cache.head_dim) return;
    PrefetchToL2(p.query_weight + 8 * threadIdx.x);
    PrefetchToL2(p.key_weight + 8 * threadIdx.x);
    PrefetchToL2(p.turns + 4 * threadIdx.x);
  }

  __device__ void Finish() const {
    const HeadPreparation& p = a_.preparation;
    const int dim = a_.cache.head_dim, half = dim / 2, cached_head = head_ - a_.query_heads;
    float squares = 0;
#pragma unroll
    for (int n = 0; n < kPairs; ++n) {
      const float first = ToFloat(firsts_[n]), second = ToFloat(seconds_[n]);
      if (32 * n + LaneIndex() < half) squares += first * first + second * second;
    }
    const float scale = InverseRms(LaneSum(squares), dim, p.eps);
    if (cached_head >= 0 && place_ < 0) return;

    Bf16* to = cached_head < 0 ? a_.q + (static_cast<size_t>(token_) * a_.query_heads + head_) * dim
                               : a_.cache.At(place_, cached_head);
#pragma unroll
    for (int n = 0; n < kPairs; ++n) {
      const int i = 32 * n + LaneIndex();
      if (i >= half) continue;
      float2 pair = {ToFloat(firsts_[n]), ToFloat(seconds_[n])};
      if (cached_head < a_.cache.kv_heads) {
        pair = {pair.x * scale * weights_[n].x, pair.y * scale * weights_[n].y};
        Rotate(pair.x, pair.y, turns_[n], position_, p.rope_magnitude);
      }
      to[i] = ToBf16(pair.x);
      to[half + i] = ToBf16(pair.y);
    }
  }

 private:
  static constexpr int kPairs = (kDim < kMaxPreparedDim ? kDim : kMaxPreparedDim) / 2 / 32;

  const Attention& a_;
  const int token_, head_;
  int place_, position_;
  Bf16 firsts_[kPairs], seconds_[kPairs];
  float2 weights_[kPairs];
  uint64_t turns_[kPairs];
};

}  // namespace nibble::cuda
