// The matrix product of every format, for any number of tokens, with what is fused to it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "kernels/cuda/attention/cache_layout.h"
#include "kernels/cuda/launch/queue.h"
#include "kernels/cuda/matmul/gemm_plan.h"
#include "kernels/cuda/weights/tiles.h"

namespace nibble::cuda {

// RMSNorm without a kernel. Whatever writes the residual stream h also writes bf16(weight * h), and
// the sum of h^2 over each 16 columns. The next product reads the former, adds up the latter, and
// divides its own result by the root mean square.
inline constexpr int kColumnsPerSquare = kTileRows;
struct NormOutput {
  const float* weight;  // Null if nothing is to be written.
  Bf16* scaled;         // [tokens][columns]
  float* squares;       // [tokens][columns / kColumnsPerSquare]
};
struct NormInput {
  const float* squares;  // Null if the input is used as it is. Needs columns % 64 == 0.
  float eps;
};

// What becomes of the sums, after the norm's scale and the bias.
struct Epilogue {
  enum class Kind {
    kBf16,      // y is [tokens][rows].
    kF32,       // Likewise.
    kResidual,  // y += sums, and `next_norm`. Needs rows % 16 == 0.
    kGated,     // Rows in kPairedParts order: y is activation(gate) * up, [tokens][rows / 2].
    kQkv,       // Rows in kPairedHalves order: RoPE; queries to y, keys and values to the cache.
  };

  Kind kind;
  void* y;
  const float* bias;  // In the order of the matrix's rows, or null.
  NormOutput next_norm;
  bool gelu;  // In place of SiLU.

  int query_heads;
  CacheView cache;
  const int32_t *positions, *places;
  const uint64_t* turns;
  float rope_magnitude;

  // [tokens][rows], or null. It joins the sums first. Needs rows % 16 == 0, and not kResidual.
  const Bf16* addend;
};

// For a product with a bank. Its output has a row for each assignment or, if kReduced, each token.
struct ExpertRoutes {
  Routed routed = Routed::kNo;
  int top_k, experts;
  bool x_by_token;  // x has a row for each token, and not for each assignment.
  const int32_t*
      indices;  // Of each expert among the matrices, -1 to skip it; null for all in turn.
  const int32_t* selected;
  const float* weights;              // kReduced
  const int32_t *offsets, *sources;  // kGrouped
  // The kernel before this one is a product with the same routes. It saw them written before it
  // let this one start, which can therefore load its weights early.
  bool readable_early;
  const float* scores;  // For kVector, in place of `selected` and `weights`: the router's.
  bool renormalize;
  int32_t* chosen;    // Where it then writes what `selected` would hold.
  bool rounds_parts;  // kReduced: each slot's product is rounded to bf16 before it is weighed.
};

// Weights, most often of a later product, that this one has L2 fetch while the memory would be
// idle. The chunks are spread over the whole matrix, so that the memory stays busy with the rest
// while they are used.
struct Lookahead {
  static constexpr int kChunkBytes = 4608;

  static Lookahead Of(std::span<const std::byte> weights, size_t wanted_bytes) {
    const size_t chunks = std::min(weights.size(), wanted_bytes) / kChunkBytes;
    if (chunks == 0) return {};
    return {weights.data(), static_cast<int>(chunks),
            static_cast<uint32_t>(weights.size() / chunks / 128 * 128)};
  }

  const std::byte* data;
  int chunks;
  uint32_t stride;
};

struct Gemm {
  TiledMatrix matrix;  // With routes, the first of several that follow each other.
  const Bf16* x;       // Aligned to 16 bytes, with each token padded to whole tiles with zeros.
  int tokens;          // Rows of the output.
  NormInput norm;
  Epilogue epilogue;
  ExpertRoutes routes;
  Lookahead lookahead;
  // The matrix's MatrixSource::ColumnOrder and then its inverse as uint16_t, or null.
  // CudaDevice::Multiply applies it, or has the kernel for one token do so.
  const int32_t* column_order;
  // For kVector and kNarrow, or null: LowRankProduct::x_readable_signal. The product then runs
  // beside the kernels before it, and waits for them only before its epilogue.
  const unsigned* x_readable_signal;

  // The same product for some of the tokens. It must have no routes.
  Gemm Part(size_t first_token, int count, size_t x_pitch) const;
  NIBBLE_HD int x_rows() const { return routes.x_by_token ? tokens / routes.top_k : tokens; }
};

// Whether rows of this length, from this address, can be a product's x as they are.
inline bool IsGemmInput(const Bf16* x, size_t columns) {
  return columns % kTileColumns == 0 && reinterpret_cast<uintptr_t>(x) % 16 == 0;
}

cudaError_t LaunchGemm(const Queue& queue, const Gemm& gemm, const GemmPlan& plan);

// Fills queue.norm_scales, for each row of x.
cudaError_t LaunchNormScales(const Queue& queue, const Gemm& gemm);

cudaError_t LaunchGemv(const Queue& queue, const Gemm& gemm, const GemmPlan& plan);

// The kernels of one format. Each is compiled in one of the gemm_*.cu or qmm_*.cu files.
template <Rule kRule, int kBits, int kMaxGroups, bool kFixedGroups = true>
cudaError_t LaunchQmmOf(const Queue& queue, const Gemm& gemm, const GemmPlan& plan);
template <Rule kRule, int kBits, int kMaxGroups, bool kFixedGroups = true>
cudaError_t LaunchGemmOf(const Queue& queue, const Gemm& gemm, const GemmPlan& plan);

}  // namespace nibble::cuda
