#pragma once

#include "kernels/cuda/arch/formulas.cuh"
#include "kernels/cuda/attention/attention.h"

namespace nibble::cuda {

// One warp's HeadPreparation of a token's heads, which are counted over queries, keys and values. A
// lane has two neighbours of each 64 of RoPE's pairs, which go on past the last that turns.
template <int kDim>
class HeadPreparer {
  static constexpr int kRuns = kDim <= 128 ? 1 : kMaxPreparedDim / 128;
  static constexpr uint32_t kNowhere = ~0u;  // In place of an address in shared memory.

 public:
  struct Head {
    uint32_t halves[2][kRuns];
  };
  // Where each pair of a Head goes in shared memory.
  struct SharedTarget {
    uint32_t halves[2][kRuns];
  };

  // Reads nothing that a kernel writes.
  __device__ HeadPreparer(const Attention& a, int token) : a_(a), token_(token) {
    const HeadPreparation& p = a.preparation;
    place_ = p.places[token];
    const int position = p.positions[token];
#pragma unroll
    for (int n = 0; n < kRuns; ++n) {
      const int index = min(pair(n), a.cache.head_dim / 2 - 2);
      const int i = firsts_[n] = index + index / p.pair_distance * p.pair_distance;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        query_weights_[n][j] = {p.query_weight[i + j], p.query_weight[element(n, 1) + j]};
        key_weights_[n][j] = {p.key_weight[i + j], p.key_weight[element(n, 1) + j]};
        const float2 angle = CosAndSin(p.turns[min(index, p.turning_pairs - 2) + j], position);
        angles_[n][j] = turns(n) ? angle : float2{1, 0};
      }
    }
  }

  __device__ const Bf16* Source(int head) const {
    const int gates = a_.preparation.gated ? a_.query_heads : 0;
    const size_t heads = a_.query_heads + gates + 2 * a_.cache.kv_heads;
    return a_.preparation.qkv + (token_ * heads + head + min(head, gates)) * a_.cache.head_dim;
  }

  // In q or in the cache. It is null for the keys and values of a token without a place.
  __device__ Bf16* Target(int head) const {
    if (head >= a_.query_heads) {
      return place_ < 0 ? nullptr : a_.cache.At(place_, head - a_.query_heads);
    }
    return a_.q + (static_cast<size_t>(token_) * a_.query_heads + head) * a_.cache.head_dim;
  }

  __device__ Head Load(const Bf16* source) const {
    Head loaded;
    ForEachPair([&](int h, int n) {
      const uint32_t word = LoadPair(source + element(n, h));
      loaded.halves[h][n] = has(n) ? word : 0;
    });
    return loaded;
  }

  // The norm and RoPE, unless it is a value head.
  __device__ Head Prepare(int head, Head values) const {
    const bool is_value =
        head >= a_.query_heads + a_.cache.kv_heads;  // No branch, so that heads overlap.
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      const float2 pair = Unpack(values.halves[i % 2][i / 2]);
      squares = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares));
    }
    const HeadPreparation& p = a_.preparation;
    const float scale = InverseRms(LaneSum(squares), a_.cache.head_dim, p.eps);
#pragma unroll
    for (int n = 0; n < kRuns; ++n) {
      const float2 firsts = Unpack(values.halves[0][n]), seconds = Unpack(values.halves[1][n]);
      float2 pairs[] = {{firsts.x, seconds.x}, {firsts.y, seconds.y}};
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float2 weights = head < a_.query_heads ? query_weights_[n][j] : key_weights_[n][j];
        pairs[j] = {pairs[j].x * scale * weights.x, pairs[j].y * scale * weights.y};
        Rotate(pairs[j].x, pairs[j].y, angles_[n][j], turns(n) ? p.rope_magnitude : 1);
      }
      values.halves[0][n] = is_value ? values.halves[0][n] : Pack(pairs[0].x, pairs[1].x);
      values.halves[1][n] = is_value ? values.halves[1][n] : Pack(pairs[0].y, pairs[1].y);
    }
    return values;
  }

  __device__ void Store(Bf16* target, const Head& values) const {
    ForEachPair([&](int h, int n) {
      if (target != nullptr && has(n))
        *reinterpret_cast<uint32_t*>(target + element(n, h)) = values.halves[h][n];
    });
  }

  // From address_of(element). Nothing is stored at a target that is not wanted.
  template <class AddressOf>
  __device__ SharedTarget Addresses(bool wanted, AddressOf address_of) const {
    SharedTarget addresses;
    ForEachPair([&](int h, int n) {
      const uint32_t address = address_of(element(n, h));
      addresses.halves[h][n] = Opaque(wanted && has(n) ? address : kNowhere);
    });
    return addresses;
  }

  __device__ static void Store(const SharedTarget& addresses, const Head& values) {
    ForEachPair([&](int h, int n) {
      if (addresses.halves[h][n] != kNowhere)
        StoreShared(addresses.halves[h][n], values.halves[h][n]);
    });
  }

 private:
  template <class Body>
  __device__ static void ForEachPair(Body body) {
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) body(i % 2, i / 2);
  }

  __device__ static int pair(int run) { return 64 * run + 2 * LaneIndex(); }
  __device__ bool has(int run) const { return 2 * pair(run) < a_.cache.head_dim; }
  __device__ bool turns(int run) const { return pair(run) < a_.preparation.turning_pairs; }
  __device__ int element(int run, int partner) const {
    return firsts_[run] + partner * a_.preparation.pair_distance;
  }

  const Attention& a_;
  const int token_;
  int place_, firsts_[kRuns];
  float2 query_weights_[kRuns][2], key_weights_[kRuns][2], angles_[kRuns][2];
};

}  // namespace nibble::cuda
