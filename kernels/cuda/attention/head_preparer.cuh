// One warp's HeadPreparation: the RMSNorm and RoPE of a whole head, in registers.
//
// RoPE turns element i together with its partner i + pair_distance. The head's elements are
// numbered as head_dim / 2 such pairs, including those that do not turn. In run n, lane l has the
// pairs 64n + 2l and 64n + 2l + 1, as two words of two bf16 values. So the rotation needs no
// shuffle:
//
//   head:          | e0 e1 | e2 e3 | ...  | eD eD+1 | eD+2 eD+3 | ...      with D = pair_distance
//   words[0][0]:    lane 0  lane 1
//   words[1][0]:                           lane 0    lane 1
#pragma once

#include "kernels/cuda/arch/formulas.cuh"
#include "kernels/cuda/attention/attention.h"

namespace nibble::cuda {

// Prepares one token's heads. A `head` counts the query heads, then the key heads, then the value
// heads.
template <int kDim>
class HeadPreparer {
  static constexpr int kRuns = kDim <= 128 ? 1 : kMaxPreparedDim / 128;
  static constexpr uint32_t kNowhere = ~0u;  // A shared address at which nothing is stored.

 public:
  // This lane's share of a head.
  struct HeadValues {
    uint32_t words[2][kRuns];
  };
  // Where each word of a HeadValues goes in shared memory.
  struct SharedAddresses {
    uint32_t of_word[2][kRuns];
  };

  // This loads the norms' weights and computes the angles. It may run before the PDL wait.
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

  // Where the projection left a head.
  __device__ const Bf16* Source(int head) const {
    const int gates = a_.preparation.gated ? a_.query_heads : 0;
    const size_t heads = a_.query_heads + gates + 2 * a_.cache.kv_heads;
    return a_.preparation.qkv + (token_ * heads + head + min(head, gates)) * a_.cache.head_dim;
  }

  // Where a head goes, in q or in the cache. It is null for a key or value that is not to be
  // stored.
  __device__ Bf16* Target(int head) const {
    if (head >= a_.query_heads) {
      return place_ < 0 ? nullptr : a_.cache.At(place_, head - a_.query_heads);
    }
    return a_.q + (static_cast<size_t>(token_) * a_.query_heads + head) * a_.cache.head_dim;
  }

  __device__ HeadValues Load(const Bf16* source) const {
    HeadValues loaded;
    ForEachWord([&](int h, int n) {
      const uint32_t word = LoadPair(source + element(n, h));
      loaded.words[h][n] = has(n) ? word : 0;
    });
    return loaded;
  }

  // Applies the norm and RoPE, but returns a value head unchanged. It selects the result in place
  // of branching, so that the compiler can interleave the work on several heads.
  __device__ HeadValues Prepare(int head, HeadValues values) const {
    const bool is_value = head >= a_.query_heads + a_.cache.kv_heads;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      const float2 pair = Unpack(values.words[i % 2][i / 2]);
      squares = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares));
    }
    const HeadPreparation& p = a_.preparation;
    const float scale = InverseRms(LaneSum(squares), a_.cache.head_dim, p.eps);
#pragma unroll
    for (int n = 0; n < kRuns; ++n) {
      const float2 firsts = Unpack(values.words[0][n]), seconds = Unpack(values.words[1][n]);
      float2 pairs[] = {{firsts.x, seconds.x}, {firsts.y, seconds.y}};
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float2 weights = head < a_.query_heads ? query_weights_[n][j] : key_weights_[n][j];
        pairs[j] = {pairs[j].x * scale * weights.x, pairs[j].y * scale * weights.y};
        Rotate(pairs[j].x, pairs[j].y, angles_[n][j], turns(n) ? p.rope_magnitude : 1);
      }
      values.words[0][n] = is_value ? values.words[0][n] : Pack(pairs[0].x, pairs[1].x);
      values.words[1][n] = is_value ? values.words[1][n] : Pack(pairs[0].y, pairs[1].y);
    }
    return values;
  }

  __device__ void StoreToGlobal(Bf16* target, const HeadValues& values) const {
    ForEachWord([&](int h, int n) {
      if (target != nullptr && has(n))
        *reinterpret_cast<uint32_t*>(target + element(n, h)) = values.words[h][n];
    });
  }

  // Computes address_of(element) for each word. Unless `wanted`, StoreToShared will store nothing.
  template <class AddressOf>
  __device__ SharedAddresses Addresses(bool wanted, AddressOf address_of) const {
    SharedAddresses addresses;
    ForEachWord([&](int h, int n) {
      const uint32_t address = address_of(element(n, h));
      addresses.of_word[h][n] = Opaque(wanted && has(n) ? address : kNowhere);
    });
    return addresses;
  }

  __device__ static void StoreToShared(const SharedAddresses& addresses, const HeadValues& values) {
    ForEachWord([&](int h, int n) {
      if (addresses.of_word[h][n] != kNowhere)
        StoreShared(addresses.of_word[h][n], values.words[h][n]);
    });
  }

 private:
  // Calls body(partner, run) for each word.
  template <class Body>
  __device__ static void ForEachWord(Body body) {
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) body(i % 2, i / 2);
  }

  // This lane's first pair in a run; whether the head has that pair; and whether it turns.
  __device__ static int pair(int run) { return 64 * run + 2 * LaneIndex(); }
  __device__ bool has(int run) const { return 2 * pair(run) < a_.cache.head_dim; }
  __device__ bool turns(int run) const { return pair(run) < a_.preparation.turning_pairs; }
  __device__ int element(int run, int partner) const {
    return firsts_[run] + partner * a_.preparation.pair_distance;
  }

  const Attention& a_;
  const int token_;
  int place_;
  int firsts_[kRuns];  // The element at which words[0][run] starts.
  float2 query_weights_[kRuns][2], key_weights_[kRuns][2], angles_[kRuns][2];
};

}  // namespace nibble::cuda
