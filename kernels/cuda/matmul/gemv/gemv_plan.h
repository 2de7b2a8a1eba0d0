// The launch geometries of the kernel for one token, and its shared memory.
#pragma once

#include <optional>
#include <vector>

#include "kernels/cuda/matmul/gemm_plan.h"

namespace nibble::cuda {

inline constexpr int kMaxGemvWarps = 16;      // That multiply. One more runs the epilogue.
inline constexpr int kGemvFinishedTiles = 8;  // By each warp.
// Of a mixture. Each of its tokens reads its experts for itself, and L2 serves those that they
// share.
inline constexpr int kMaxGemvExperts = 256, kMaxGemvTokens = 8;

// A warp's ring has this many stages, of two tiles each.
inline constexpr int kGemvStages[] = {5, 3, 2};

// In this order, after the table if there is one.
struct GemvBytes {
  int x, rings, sums;

  NIBBLE_HD GemvBytes(const GemmPlan& plan, const TiledMatrix& matrix)
      : x(plan.column_warps / plan.segments * matrix.column_tiles() * kTileColumns * sizeof(Bf16)),
        rings(plan.row_warps * plan.column_warps * plan.stages * 2 * matrix.format.tile_bytes()),
        sums(plan.row_tiles * plan.column_warps * kTileRows * sizeof(float)) {}
};

// Whether each step of a block takes the next bytes of the matrix, which the memory prefers.
NIBBLE_HD bool ReadsInOrder(const GemmPlan& plan, const TiledMatrix& matrix) {
  return plan.row_warps == 2 && plan.row_tiles % 2 == 0 && plan.column_warps == plan.segments &&
         (matrix.column_tiles() & (plan.segments - 1)) == 0;
}

// Whether the kernel can itself put x into the matrix's column order. A thread moves this many
// runs of 8 values.
inline constexpr int kGemvOrderedRuns = 4;
inline bool OrdersItsInput(const GemmPlan& plan, const TiledMatrix& matrix) {
  return plan.kind == GemmKind::kVector && matrix.format.rule == Rule::kZeroPoint &&
         matrix.columns <= 8 * kGemvOrderedRuns * plan.threads();
}

// For kSelected, each assignment has blocks of its own. For kReduced each token has, with warps for
// each slot. With `segments` 0, in any order of summation.
std::vector<GemmPlan> GemvCandidates(const TiledMatrix& matrix, const ExpertWork& work,
                                     int segments, const GpuLimits& limits);
// There is none for the rarer formats, or on a GPU whose kernels do not take halves.
std::optional<GemmPlan> PlanGemv(const TiledMatrix& matrix, const ExpertWork& work, int segments,
                                 const GpuLimits& limits);

}  // namespace nibble::cuda
