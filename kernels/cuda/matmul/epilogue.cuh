// The device code of an Epilogue, which every matrix product shares, so that all of them round
// alike.
//
// The 16 rows of a tile are finished, for one token, by 8 / kWidth neighbouring threads. Each takes
// kWidth rows of the upper half and the rows that are 8 below them. With kWidth = 2:
//
//     row      0 1   2 3   4 5   6 7   8 9   10 11   12 13   14 15
//     thread    0     1     2     3     0      1       2       3
//
// In the paired RowOrders, rows g and g + 8 are a gate and its up, or partners in RoPE, so one
// thread holds both. Only a sum of squares needs a shuffle.
#pragma once

#include "kernels/cuda/arch/formulas.cuh"
#include "kernels/cuda/matmul/gemm.h"

namespace nibble::cuda {

// One thread's rows of a tile, from `row` on, for any token. Every width gives the same bits.
template <int kWidth>
class RowEpilogue {
 public:
  using Sums = Values<float, 2 * kWidth>;  // The upper rows come first.
  // What the epilogue reads from global memory for one token: the residual, the addend, or the
  // token's position and place in the cache. A kernel fetches these early, to hide their latency.
  struct Operands {
    Values<uint32_t, kWidth / 2> halves[2];
  };

  // The constructor loads only what no kernel writes, so it may run before the PDL wait.
  // `matrix` is the index of a routed product's matrix.
  __device__ RowEpilogue(const Gemm& gemm, int row, int matrix = 0)
      : gemm_(gemm), row_(row), matrix_(matrix) {
    const Epilogue& e = gemm.epilogue;
    if (row >= gemm.matrix.rows) return;
    if (kKeepsBias && e.bias != nullptr) bias_ = LoadBias();
    const void *upper = nullptr, *lower = nullptr;
    if (e.next_norm.weight != nullptr) {
      upper = e.next_norm.weight + row;
      lower = e.next_norm.weight + row + 8;
    } else if (e.kind == Epilogue::Kind::kQkv) {
      upper = e.turns + element();
      lower = e.turns + element() + kWidth / 2;
    }
    if (upper == nullptr) return;
    constants_[0] = *static_cast<const Values<uint32_t, kWidth>*>(upper);
    constants_[1] = *static_cast<const Values<uint32_t, kWidth>*>(lower);
  }

  // Prefetches into L2 what the constructor loads.
  __device__ static void Prefetch(const Gemm& gemm, int row, int matrix) {
    const Epilogue& e = gemm.epilogue;
    if (row >= gemm.matrix.rows) return;
    if (e.bias != nullptr) PrefetchToL2(e.bias + matrix * gemm.matrix.rows + row);
    if (e.next_norm.weight != nullptr) PrefetchToL2(e.next_norm.weight + row);
    if (e.kind == Epilogue::Kind::kQkv) PrefetchToL2(e.turns + row % e.cache.head_dim / 2);
  }

  __device__ Operands Fetch(int token) const {
    const Epilogue& e = gemm_.epilogue;
    Operands operands{};
    if (token >= gemm_.tokens || row_ >= gemm_.matrix.rows) return operands;
    if (e.kind == Epilogue::Kind::kQkv) {
      operands.halves[0][0] = e.positions[token];
      operands.halves[1][0] = e.places[token];
    } else if (const Bf16* terms = TermsOf(e)) {
      operands = Load(terms, token);
    }
    return operands;
  }

  __device__ static void PrefetchOperands(const Gemm& gemm, int row, int token) {
    const Bf16* terms = TermsOf(gemm.epilogue);
    if (terms != nullptr && row < gemm.matrix.rows) {
      PrefetchToL2(terms + static_cast<size_t>(token) * gemm.matrix.rows + row);
    }
  }

  // Runs the epilogue, where `scale` is the norm scale. The threads of a tile call this together.
  __device__ void Finish(int token, const Sums& v, float scale, const Operands& operands) const {
    if (row_ >= gemm_.matrix.rows) return;
    const unsigned lanes = ((1u << kThreads) - 1) << (LaneIndex() & -kThreads);
    StoreSquare(true, lanes, token, StoreSums(token, v, scale, operands));
  }
  // This is Finish for a whole warp, some of whose lanes may have no token. A shuffle among only
  // some lanes, anywhere in a loop, would make ptxas give up its uniform registers throughout that
  // loop.
  __device__ void FinishIf(bool has_token, int token, const Sums& v, float scale,
                           const Operands& operands) const {
    const bool stores = has_token && row_ < gemm_.matrix.rows;
    StoreSquare(stores, kAllLanes, token, stores ? StoreSums(token, v, scale, operands) : 0);
  }

 private:
  using Pairs = Values<uint32_t, kWidth / 2>;
  static constexpr int kThreads = 8 / kWidth;
  static constexpr bool kKeepsBias = kWidth == 2;  // Wider rows have no registers to spare for it.

  // Returns this thread's share of the next norm's sum of squares.
  __device__ float StoreSums(int token, Sums v, float scale, const Operands& operands) const {
    if (const Epilogue& e = gemm_.epilogue; e.addend != nullptr) {
      AddAddend(e.kind == Epilogue::Kind::kQkv ? Load(e.addend, token) : operands, v);
    }
    if (gemm_.epilogue.bias == nullptr) {
#pragma unroll
      for (int i = 0; i < 2 * kWidth; ++i) v[i] = fmaf(v[i], scale, 0);
    } else {
      const Sums bias = kKeepsBias ? bias_ : LoadBias();
#pragma unroll
      for (int i = 0; i < 2 * kWidth; ++i) v[i] = fmaf(v[i], scale, bias[i]);
    }
    // This tests bits, since ptxas turns comparisons into a jump table. Its entry would miss the
    // constant cache, which costs a GEMV 0.15 us.
    using Kind = Epilogue::Kind;
    const uint32_t bit = Opaque(1u << static_cast<int>(gemm_.epilogue.kind));
    const auto is = [bit](Kind kind) { return (bit >> static_cast<int>(kind) & 1) != 0; };
    if (is(Kind::kResidual)) return AddToResidual(token, v, operands);
    if (is(Kind::kGated)) {
      StoreGated(token, v);
    } else if (is(Kind::kBf16)) {
      Store<Bf16>(token, v);
    } else if (is(Kind::kF32)) {
      Store<float>(token, v);
    } else {
      StoreHead(token, v, operands.halves[0][0], operands.halves[1][0]);
    }
    return 0;
  }

  // Returns the array that is added to the sums, or null.
  __device__ static const Bf16* TermsOf(const Epilogue& e) {
    return e.kind == Epilogue::Kind::kResidual ? static_cast<const Bf16*>(e.y) : e.addend;
  }
  __device__ Operands Load(const Bf16* terms, int token) const {
    terms += Offset(token);
    return {*reinterpret_cast<const Pairs*>(terms), *reinterpret_cast<const Pairs*>(terms + 8)};
  }

  __device__ static void AddAddend(const Operands& addend, Sums& v) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        const float2 pair = Unpack(addend.halves[half][i]);
        v[half * kWidth + 2 * i] += pair.x;
        v[half * kWidth + 2 * i + 1] += pair.y;
      }
    }
  }

  __device__ void StoreSquare(bool stores, unsigned lanes, int token, float square) const {
    const NormOutput& norm = gemm_.epilogue.next_norm;
    if (norm.weight == nullptr) return;
#pragma unroll
    for (int step = 1; step < kThreads; step *= 2) square += __shfl_xor_sync(lanes, square, step);
    if (stores && row_ % kTileRows == 0) norm.squares[Offset(token) / kColumnsPerSquare] = square;
  }

  __device__ size_t Offset(int token) const {
    return static_cast<size_t>(token) * gemm_.matrix.rows + row_;
  }
  // In a paired order, returns the index of this thread's first pair of rows, counting from row
  // `first`.
  __device__ int PairIndex(int first) const { return (row_ - first) / kTileRows * 8 + row_ % 8; }
  __device__ int head() const { return row_ / gemm_.epilogue.cache.head_dim; }
  __device__ int element() const { return PairIndex(head() * gemm_.epilogue.cache.head_dim); }

  __device__ Sums LoadBias() const {
    Sums bias;
#pragma unroll
    for (int i = 0; i < 2 * kWidth; ++i) {
      const int row = row_ + i / kWidth * 8 + i % kWidth;
      bias[i] =
          row < gemm_.matrix.rows ? gemm_.epilogue.bias[matrix_ * gemm_.matrix.rows + row] : 0;
    }
    return bias;
  }

  __device__ static Pairs Packed(const float* values) {
    Pairs pairs;
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) pairs[i] = Pack(values[2 * i], values[2 * i + 1]);
    return pairs;
  }

  // Stores up to kWidth values, at once if the address allows it.
  template <class T>
  __device__ static void StoreRun(T* to, int count, const float* values) {
    using Run = Values<T, kWidth>;
    Run run;
    if constexpr (std::is_same_v<T, float>) {
      run = *reinterpret_cast<const Run*>(values);
    } else {
      reinterpret_cast<Pairs&>(run) = Packed(values);
    }
    if (count >= kWidth && reinterpret_cast<uintptr_t>(to) % alignof(Run) == 0) {
      *reinterpret_cast<Run*>(to) = run;
      return;
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i < count) to[i] = run[i];
    }
  }

  template <class T>
  __device__ void Store(int token, const Sums& v) const {
    T* y = static_cast<T*>(gemm_.epilogue.y) + Offset(token);
    StoreRun(y, gemm_.matrix.rows - row_, &v[0]);
    StoreRun(y + 8, gemm_.matrix.rows - row_ - 8, &v[kWidth]);
  }

  __device__ float AddToResidual(int token, Sums v, const Operands& old) const {
    const NormOutput& norm = gemm_.epilogue.next_norm;
    float squares[kWidth / 2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Pairs added, scaled;
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        const float2 before = Unpack(old.halves[half][i]);
        added[i] =
            Pack(before.x + v[half * kWidth + 2 * i], before.y + v[half * kWidth + 2 * i + 1]);
        const float2 h = Unpack(added[i]);
        scaled[i] = Pack(h.x * __uint_as_float(constants_[half][2 * i]),
                         h.y * __uint_as_float(constants_[half][2 * i + 1]));
        squares[i] += fmaf(h.x, h.x, h.y * h.y);
      }
      const size_t offset = Offset(token) + 8 * half;
      *reinterpret_cast<Pairs*>(static_cast<Bf16*>(gemm_.epilogue.y) + offset) = added;
      if (norm.weight != nullptr) *reinterpret_cast<Pairs*>(norm.scaled + offset) = scaled;
    }
    float square = squares[0];
    if constexpr (kWidth >= 4) square += squares[1];
    if constexpr (kWidth == 8) square += squares[2] + squares[3];
    return square;
  }

  __device__ void StoreGated(int token, Sums v) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) v[i] = Activate(gemm_.epilogue.gate, v[i], v[kWidth + i]);
    StoreRun(static_cast<Bf16*>(gemm_.epilogue.y) +
                 static_cast<size_t>(token) * (gemm_.matrix.rows / 2) + PairIndex(0),
             kWidth, &v[0]);
  }

  __device__ void StoreHead(int token, Sums v, int position, int place) const {
    const Epilogue& e = gemm_.epilogue;
    const int head_dim = e.cache.head_dim, cached_head = head() - e.query_heads;
    if (cached_head >= 0 && place < 0) return;
    if (cached_head < e.cache.kv_heads) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const uint32_t* words = &constants_[2 * i / kWidth][2 * i % kWidth];
        Rotate(v[i], v[kWidth + i], CosAndSin(uint64_t{words[1]} << 32 | words[0], position),
               e.rope_magnitude);
      }
    }
    Bf16* to = cached_head >= 0
                   ? e.cache.At<Bf16>(place, cached_head)
                   : static_cast<Bf16*>(e.y) +
                         (static_cast<size_t>(token) * e.query_heads + head()) * head_dim;
    *reinterpret_cast<Pairs*>(to + element()) = Packed(&v[0]);
    *reinterpret_cast<Pairs*>(to + element() + head_dim / 2) = Packed(&v[kWidth]);
  }

  const Gemm& gemm_;
  const int row_, matrix_;
  Sums bias_{};
  // These are the next norm's weights, or RoPE's frequencies.
  Values<uint32_t, kWidth> constants_[2] = {};
};

// The narrowest form, in which a thread's sums are one float4.
using FourRowEpilogue = RowEpilogue<2>;

__device__ inline FourRowEpilogue::Sums AsSums(float4 sums) {
  return {sums.x, sums.y, sums.z, sums.w};
}

}  // namespace nibble::cuda
