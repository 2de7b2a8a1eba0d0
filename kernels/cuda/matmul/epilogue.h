// What a matrix product does with its sums. epilogue.cuh has the device code.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/arch/gate_formula.h"
#include "kernels/cuda/attention/cache_layout.h"
#include "kernels/cuda/matmul/deferred_norm.h"
#include "kernels/spec/elementwise.h"

namespace nibble::cuda {

// Each sum becomes (sum + addend) * norm scale + bias, and then goes where the kind says. Only the
// named constructors make an Epilogue. Its fields are flat because kernels read them from their
// parameters.
struct Epilogue {
  enum class Kind { kBf16, kF32, kResidual, kGated, kQkv };

  struct QkvTargets {
    Bf16* q;  // [tokens][query_heads][head_dim]
    int query_heads;
    CacheView cache;
    const int32_t *positions, *places;  // [tokens]; a negative place in the cache is skipped
    const uint64_t* turns;              // [head_dim / 2] RoPE frequencies
    float rope_magnitude;
  };

  // These store the results in y, which is [tokens][rows].
  static Epilogue Store(Bf16* y) { return {Kind::kBf16, y}; }
  static Epilogue Store(float* y) { return {Kind::kF32, y}; }

  // Adds the results to the residual stream, which is [tokens][rows], and writes `next_norm` from
  // the new values. The rows must be a multiple of 16.
  static Epilogue Residual(Bf16* residual, const NormOutput& next_norm) {
    Epilogue epilogue(Kind::kResidual, residual);
    epilogue.next_norm = next_norm;
    return epilogue;
  }

  // Stores activation(gate) * up in y, which is [tokens][rows / 2]. The matrix's rows must be in
  // kPairedParts order.
  static Epilogue Gated(Bf16* y, Activation activation) {
    Epilogue epilogue(Kind::kGated, y);
    epilogue.gate = GateFormula::Of(activation);
    return epilogue;
  }

  // Applies RoPE to queries and keys, stores the queries, and appends the keys and values to the
  // cache. The matrix's rows must be in kPairedHalves order.
  static Epilogue Qkv(const QkvTargets& to) {
    Epilogue epilogue(Kind::kQkv, to.q);
    epilogue.query_heads = to.query_heads;
    epilogue.cache = to.cache;
    epilogue.positions = to.positions;
    epilogue.places = to.places;
    epilogue.turns = to.turns;
    epilogue.rope_magnitude = to.rope_magnitude;
    return epilogue;
  }

  // Returns the epilogue for the tokens from `first_token` on, of a matrix with `rows`.
  Epilogue FromToken(size_t first_token, size_t rows) const;

  // FromToken and CanStoreLines bind every field by name, so a new one does not compile until both
  // have decided what it means to them.
  Kind kind;
  void* y;
  // Any kind may have one. It is in the order of the matrix's rows, and a routed product has one
  // for each of its matrices.
  const float* bias = nullptr;
  NormOutput next_norm;
  GateFormula gate;
  int query_heads = 0;
  CacheView cache{};
  const int32_t *positions = nullptr, *places = nullptr;
  const uint64_t* turns = nullptr;
  float rope_magnitude = 0;
  // Any kind but kResidual may have an addend, which is [tokens][rows]: the LoRA adapters' terms.
  // The rows must then be a multiple of 16.
  const Bf16* addend = nullptr;

 private:
  Epilogue(Kind its_kind, void* output) : kind(its_kind), y(output) {}
};

}  // namespace nibble::cuda
