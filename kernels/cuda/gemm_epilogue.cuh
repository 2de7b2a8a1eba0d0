// What a matrix product does with its sums.
#pragma once

#include "kernels/cuda/formulas.cuh"
#include "kernels/cuda/gemm.h"

namespace nibble::cuda {

// Fills scales[0, tokens) with what the norm multiplies each token's sums by.
__device__ inline void ComputeNormScales(const Gemm& gemm, const int* x_rows, int tokens,
                                         float* scales) {
  constexpr int kLanes = 16;  // For each token. The order of the sum does not depend on the launch.
  constexpr int kBatch = 4;   // Loads that travel together.
  const int vectors = gemm.matrix.columns / kColumnsPerSquare / 4;
  const int slot = threadIdx.x / kLanes;
  for (int first = 0; first + slot / 2 * 2 < tokens; first += blockDim.x / kLanes) {
    const int token = first + slot;
    const auto* squares = reinterpret_cast<const float4*>(gemm.norm.squares) +
                          static_cast<size_t>(x_rows[min(token, tokens - 1)]) * vectors;
    float sum = 0;
#pragma unroll 1
    for (int start = threadIdx.x % kLanes; start < vectors; start += kBatch * kLanes) {
      float4 batch[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (start + i * kLanes < vectors) batch[i] = __ldcg(squares + start + i * kLanes);
      }
#pragma unroll
      for (const float4& four : batch) sum += (four.x + four.y) + (four.z + four.w);
    }
    sum = LaneSum<kLanes>(sum);
    if (token < tokens && threadIdx.x % kLanes == 0) {
      scales[token] = InverseRms(sum, gemm.matrix.columns, gemm.norm.eps);
    }
  }
}

// One thread's four rows of a tile, for any token: `row` and the next in x and y of a float4, and
// the two that are 8 below them in z and w. Four neighbouring threads cover the tile.
class RowQuartet {
 public:
  // What a token's epilogue reads from global memory, so that it can be fetched ahead.
  using Operands = uint2;

  // Loads only what no kernel writes.
  __device__ RowQuartet(const Gemm& gemm, int row) : gemm_(gemm), row_(row) {
    const Epilogue& e = gemm.epilogue;
    if (e.bias != nullptr) bias_ = LoadRows(e.bias);
    if (e.next_norm.weight != nullptr) weight_ = LoadRows(e.next_norm.weight);
    if (e.kind == Epilogue::Kind::kQkv) {
      turns_[0] = e.turns[element()];
      turns_[1] = e.turns[element() + 1];
    }
  }

  // Brings the same into L2.
  __device__ static void Prefetch(const Gemm& gemm, int row) {
    const Epilogue& e = gemm.epilogue;
    if (row >= gemm.matrix.rows) return;
    if (e.bias != nullptr) PrefetchToL2(e.bias + row);
    if (e.next_norm.weight != nullptr) PrefetchToL2(e.next_norm.weight + row);
    if (e.kind == Epilogue::Kind::kQkv) PrefetchToL2(e.turns + row % e.cache.head_dim / 2);
  }

  __device__ Operands Fetch(int token) const {
    const Epilogue& e = gemm_.epilogue;
    if (token >= gemm_.tokens || row_ >= gemm_.matrix.rows) return {};
    if (e.kind == Epilogue::Kind::kResidual) {
      const Bf16* h = static_cast<const Bf16*>(e.y) + Offset(token);
      return {LoadPair(h), LoadPair(h + 8)};
    }
    if (e.kind == Epilogue::Kind::kQkv) return make_uint2(e.positions[token], e.places[token]);
    return {};
  }

  __device__ void PrefetchOperands(int token) const {
    const Epilogue& e = gemm_.epilogue;
    if (e.kind == Epilogue::Kind::kResidual && row_ % kTileRows == 0 && row_ < gemm_.matrix.rows) {
      PrefetchToL2(static_cast<const Bf16*>(e.y) + Offset(token));
    }
  }

  // The four threads of a tile call this together.
  __device__ void Finish(int token, float4 sums, float scale, Operands operands) const {
    if (row_ >= gemm_.matrix.rows) return;
    const float4 v = {fmaf(sums.x, scale, bias_.x), fmaf(sums.y, scale, bias_.y),
                      fmaf(sums.z, scale, bias_.z), fmaf(sums.w, scale, bias_.w)};
    switch (gemm_.epilogue.kind) {
      case Epilogue::Kind::kBf16:
        return Store<__nv_bfloat16>(token, v);
      case Epilogue::Kind::kF32:
        return Store<float>(token, v);
      case Epilogue::Kind::kResidual:
        return AddToResidual(token, v, operands);
      case Epilogue::Kind::kGated:
        return StoreGated(token, v);
      case Epilogue::Kind::kQkv:
        return StoreHead(token, v, operands.x, operands.y);
    }
  }

 private:
  __device__ size_t Offset(int token) const {
    return static_cast<size_t>(token) * gemm_.matrix.rows + row_;
  }
  // In a paired order: the index of the first pair, among those that start at row `first`.
  __device__ int PairIndex(int first) const { return (row_ - first) / kTileRows * 8 + row_ % 8; }
  __device__ int head() const { return row_ / gemm_.epilogue.cache.head_dim; }
  __device__ int element() const { return PairIndex(head() * gemm_.epilogue.cache.head_dim); }

  __device__ float4 LoadRows(const float* values) const {
    const auto at = [&](int i) { return row_ + i < gemm_.matrix.rows ? values[row_ + i] : 0; };
    return {at(0), at(1), at(8), at(9)};
  }

  // Stores up to two values, at once if the address allows it.
  template <class T>
  __device__ static void StoreTwo(T* to, int count, float first, float second) {
    struct alignas(2 * sizeof(T)) Two {
      T first, second;
    };
    if (count > 1 && reinterpret_cast<uintptr_t>(to) % sizeof(Two) == 0) {
      *reinterpret_cast<Two*>(to) = {T(first), T(second)};
    } else {
      if (count > 0) to[0] = first;
      if (count > 1) to[1] = second;
    }
  }

  template <class T>
  __device__ void Store(int token, float4 v) const {
    T* y = static_cast<T*>(gemm_.epilogue.y) + Offset(token);
    StoreTwo(y, gemm_.matrix.rows - row_, v.x, v.y);
    StoreTwo(y + 8, gemm_.matrix.rows - row_ - 8, v.z, v.w);
  }

  __device__ void AddToResidual(int token, float4 v, Operands old) const {
    const auto add = [](uint32_t pair, float first, float second) {
      return Pack(Unpack(pair).x + first, Unpack(pair).y + second);
    };
    const uint32_t upper = add(old.x, v.x, v.y), lower = add(old.y, v.z, v.w);
    auto* h = reinterpret_cast<uint32_t*>(static_cast<Bf16*>(gemm_.epilogue.y) + Offset(token));
    h[0] = upper;
    h[4] = lower;

    const NormOutput& norm = gemm_.epilogue.next_norm;
    if (norm.weight == nullptr) return;
    const float2 a = Unpack(upper), b = Unpack(lower);
    StorePair(norm.scaled + Offset(token), a.x * weight_.x, a.y * weight_.y);
    StorePair(norm.scaled + Offset(token) + 8, b.x * weight_.z, b.y * weight_.w);
    const unsigned quartets = 0xfu << (LaneIndex() & ~3);
    float square = fmaf(a.x, a.x, a.y * a.y) + fmaf(b.x, b.x, b.y * b.y);
    square += __shfl_xor_sync(quartets, square, 1);
    square += __shfl_xor_sync(quartets, square, 2);
    if (row_ % kTileRows == 0) norm.squares[Offset(token) / kColumnsPerSquare] = square;
  }

  __device__ void StoreGated(int token, float4 v) const {
    auto* y = static_cast<__nv_bfloat16*>(gemm_.epilogue.y) +
              static_cast<size_t>(token) * (gemm_.matrix.rows / 2) + PairIndex(0);
    const bool gelu = gemm_.epilogue.gelu;
    StoreTwo(y, 2, (gelu ? Gelu(v.x) : Silu(v.x)) * v.z, (gelu ? Gelu(v.y) : Silu(v.y)) * v.w);
  }

  __device__ void StoreHead(int token, float4 v, int position, int place) const {
    const Epilogue& e = gemm_.epilogue;
    const int head_dim = e.cache.head_dim, cached_head = head() - e.query_heads;
    if (cached_head >= 0 && place < 0) return;
    if (cached_head < e.cache.kv_heads) {
      Rotate(v.x, v.z, turns_[0], position, e.rope_magnitude);
      Rotate(v.y, v.w, turns_[1], position, e.rope_magnitude);
    }
    Bf16* to = cached_head >= 0
                   ? e.cache.At(place, cached_head)
                   : static_cast<Bf16*>(e.y) +
                         (static_cast<size_t>(token) * e.query_heads + head()) * head_dim;
    StorePair(to + element(), v.x, v.y);
    StorePair(to + element() + head_dim / 2, v.z, v.w);
  }

  const Gemm& gemm_;
  const int row_;
  float4 bias_{}, weight_{};
  uint64_t turns_[2] = {};
};

}  // namespace nibble::cuda
