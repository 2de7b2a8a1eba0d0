// What the attention kernels share about a head, and about what a query sees. Each kernel is a
// template on the cache's Element, and on kDim, the head size rounded up to 64, 128, 256 or 512.
// The padding is zeros, and exists only in shared memory and registers.
#pragma once

#include <type_traits>

#include "base/math.h"
#include "kernels/cuda/arch/formulas.cuh"
#include "kernels/cuda/attention/attention.h"

namespace nibble::cuda {

template <class Element>
inline constexpr bool kIsFp8 = std::is_same_v<Element, Fp8>;

// Calls launch.operator()<kDim, Element>().
template <class Launcher>
cudaError_t WithHeadsOf(const ScaledCache& cache, Launcher launch) {
  const auto with_dim = [&]<class Element>(Element) {
    if (cache.head_dim <= 64) return launch.template operator()<64, Element>();
    if (cache.head_dim <= 128) return launch.template operator()<128, Element>();
    if (cache.head_dim <= 256) return launch.template operator()<256, Element>();
    return launch.template operator()<512, Element>();
  };
  switch (cache.format) {
    case KvFormat::kBf16:
      return with_dim(Bf16{});
    case KvFormat::kFp8:
      return with_dim(Fp8{});
  }
  return cudaErrorInvalidValue;
}

// These give the factors of a KV head's scores and of its output.
template <class Element>
__device__ float ScoreScale(const Attention& a, int kv_head) {
  return kIsFp8<Element> ? a.scale * a.cache.Scale(kv_head) : a.scale;
}
template <class Element>
__device__ float ValueScale(const Attention& a, int kv_head) {
  return kIsFp8<Element> ? a.cache.Scale(a.cache.kv_heads + kv_head) : 1;
}

// One head of one of the step's tokens.
struct Query {
  int token, head;

  // Where it is in q and in y.
  __device__ size_t Offset(const Attention& a) const {
    return (static_cast<size_t>(token) * a.query_heads + head) * a.cache.head_dim;
  }
  __device__ const Bf16* Gates(const Attention& a) const {
    return a.gates + static_cast<size_t>(token) * a.gate_pitch + head * a.gate_head_pitch;
  }
  // Its sink as a score, with the factor log2(e). Without one, its weight comes out as zero.
  __device__ float Sink(const Attention& a) const {
    return a.sinks != nullptr ? a.sinks[head] * kLog2E : -INFINITY;
  }
};

// Applies a pair of gates to a pair of outputs.
__device__ __forceinline__ uint32_t Gated(uint32_t outputs, uint32_t gates) {
  const float2 y = Unpack(outputs), gate = Unpack(gates);
  return Pack(y.x * Sigmoid(gate.x), y.y * Sigmoid(gate.y));
}

// The first position in the sliding window of a query at `position`.
__device__ __forceinline__ int FirstVisible(const Attention& a, int position) {
  return a.window > 0 ? max(0, position - a.window + 1) : 0;
}

// The last position that the token at `position` of a prefill row sees. A position beyond the row,
// which is padding, counts as the row's last.
__device__ __forceinline__ int LastVisible(const Attention& a, const AttentionRow& row,
                                           int position) {
  const int token = min(position - row.first_position, row.tokens - 1);
  return a.last_seen != nullptr ? a.last_seen[row.first_token + token] : row.first_position + token;
}

// The running maximum before any key has been seen. It is finite, so that the difference of two
// maxima is never NaN.
inline constexpr float kNoScore = -1e30f;

}  // namespace nibble::cuda
