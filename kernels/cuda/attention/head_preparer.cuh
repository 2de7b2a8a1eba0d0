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

#include "kernels/cuda/arch/fp8.cuh"
#include "kernels/cuda/attention/head_dim.cuh"

namespace nibble::cuda {

// Prepares one token's heads. A `head` counts the query heads, then the key heads, then the value
// heads.
template <int kDim, class Element>
class HeadPreparer {
  static constexpr int kRuns = kDim <= 128 ? 1 : kDim / 128;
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
  // `has_grid` says whether the preparation has grid_positions.
  __device__ HeadPreparer(const Attention& a, int token, bool has_grid = false)
      : a_(a), token_(token) {
    const HeadPreparation& p = a.preparation;
    place_ = p.places[token];
    const int position = p.positions[token];
    query_magnitude_ = p.rope_magnitude;
    if (p.query_factor.beta != 0) query_magnitude_ *= p.query_factor.At(position);
#pragma unroll
    for (int n = 0; n < kRuns; ++n) {
      const int index = min(pair(n), a.cache.head_dim / 2 - 2);
      const int i = firsts_[n] = index + index / p.pair_distance * p.pair_distance;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const auto weights = [&](const float* of) {
          return of != nullptr ? float2{of[i + j], of[element(n, 1) + j]} : float2{1, 1};
        };
        query_weights_[n][j] = weights(p.query_weight);
        key_weights_[n][j] = weights(p.key_weight);
        const int turning = min(index, p.turning_pairs - 2) + j;
        const int at =
            has_grid ? p.grid_positions[token * p.axes + p.pair_axes[turning]] : position;
        const float2 angle = CosAndSin(p.turns[turning], at);
        angles_[n][j] = turns(n) ? angle : float2{1, 0};
      }
    }
  }

  // Where the projection left a head.
  __device__ const Bf16* Source(int head) const {
    const HeadPreparation& p = a_.preparation;
    if (p.kv_parts == 1 && IsValue(head)) head -= a_.cache.kv_heads;
    if (p.gated) head += min(head, a_.query_heads);
    return p.qkv + static_cast<size_t>(token_) * p.pitch + head * a_.cache.head_dim;
  }

  // Where a head goes, in q or in the cache. It is null for a key or value that is not to be
  // stored.
  __device__ void* Target(int head) const {
    if (head >= a_.query_heads) {
      return place_ < 0 ? nullptr : a_.cache.At<Element>(place_, head - a_.query_heads);
    }
    return a_.q + Query{token_, head}.Offset(a_);
  }

  // The factor by which a head is multiplied before it is rounded to FP8, or 0 if it stays in bf16.
  __device__ float Narrowing(int head) const {
    return kIsFp8<Element> && head >= a_.query_heads ? 1 / a_.cache.Scale(head - a_.query_heads)
                                                     : 0;
  }

  __device__ HeadValues Load(const Bf16* source) const {
    HeadValues loaded;
    ForEachWord([&](int h, int n) {
      const uint32_t word = LoadPair(source + element(n, h));
      loaded.words[h][n] = has(n) ? word : 0;
    });
    return loaded;
  }

  __device__ bool has_norms() const {
    return a_.preparation.query_weight != nullptr || a_.preparation.norms_values;
  }
  // Returns this lane's share of a head's sum of squares.
  __device__ static float Squares(const HeadValues& values) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      const float2 pair = Unpack(values.words[i % 2][i / 2]);
      squares = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares));
    }
    return squares;
  }
  __device__ float InverseRmsOf(float squares) const {
    return InverseRms(squares, a_.cache.head_dim, a_.preparation.eps);
  }
  // Returns `inverse_rms`, or 1 for a head without a norm.
  __device__ float NormScale(int head, float inverse_rms) const {
    const HeadPreparation& p = a_.preparation;
    return (IsValue(head) ? p.norms_values : p.query_weight != nullptr) ? inverse_rms : 1;
  }

  // Applies the norm, and RoPE to a query or a key. It selects in place of branching, so that the
  // compiler can interleave the work on several heads. With a `narrowing`, the words become FP8
  // pairs.
  __device__ HeadValues Prepare(int head, HeadValues values, float scale, float narrowing) const {
    const HeadPreparation& p = a_.preparation;
    const bool is_value = IsValue(head);
    const float magnitude = head < a_.query_heads ? query_magnitude_ : p.rope_magnitude;
#pragma unroll
    for (int n = 0; n < kRuns; ++n) {
      const float2 firsts = Unpack(values.words[0][n]), seconds = Unpack(values.words[1][n]);
      float2 pairs[] = {{firsts.x, seconds.x}, {firsts.y, seconds.y}};
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float2 weights = head < a_.query_heads ? query_weights_[n][j] : key_weights_[n][j];
        pairs[j] = {pairs[j].x * scale, pairs[j].y * scale};
        float2 turned = {pairs[j].x * weights.x, pairs[j].y * weights.y};
        Rotate(turned.x, turned.y, angles_[n][j], turns(n) ? magnitude : 1);
        if (!is_value) pairs[j] = turned;
      }
      values.words[0][n] = Pack(pairs[0].x, pairs[1].x);
      values.words[1][n] = Pack(pairs[0].y, pairs[1].y);
    }
    ForEachWord([&](int h, int n) {
      const float2 pair = Unpack(values.words[h][n]);
      if (narrowing != 0) values.words[h][n] = PackE4M3(pair.x * narrowing, pair.y * narrowing);
    });
    return values;
  }

  __device__ void StoreToGlobal(void* target, const HeadValues& values, float narrowing) const {
    ForEachWord([&](int h, int n) {
      if (target == nullptr || !has(n)) return;
      const unsigned pair = static_cast<unsigned>(element(n, h)) / 2;
      if (narrowing != 0) {
        static_cast<uint16_t*>(target)[pair] = values.words[h][n];
      } else {
        static_cast<uint32_t*>(target)[pair] = values.words[h][n];
      }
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

  __device__ static void StoreToShared(const SharedAddresses& addresses, const HeadValues& values,
                                       float narrowing) {
    ForEachWord([&](int h, int n) {
      if (addresses.of_word[h][n] == kNowhere) return;
      if (narrowing != 0) {
        StoreShared(addresses.of_word[h][n], static_cast<uint16_t>(values.words[h][n]));
      } else {
        StoreShared(addresses.of_word[h][n], values.words[h][n]);
      }
    });
  }

 private:
  // Calls body(partner, run) for each word.
  template <class Body>
  __device__ static void ForEachWord(Body body) {
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) body(i % 2, i / 2);
  }

  __device__ bool IsValue(int head) const { return head >= a_.query_heads + a_.cache.kv_heads; }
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
  float query_magnitude_;
  int firsts_[kRuns];  // The element at which words[0][run] starts.
  float2 query_weights_[kRuns][2], key_weights_[kRuns][2], angles_[kRuns][2];
};

}  // namespace nibble::cuda
