// The launch plans of the GEMV.
#pragma once

#include <optional>
#include <vector>

#include "kernels/cuda/launch/gpu_limits.h"
#include "kernels/cuda/matmul/routes.h"
#include "kernels/cuda/weights/tiles.h"

namespace nibble::cuda {

inline constexpr int kMaxGemvWorkers = 16;  // A block has these warps and one more, its assistant.
// Each warp runs the epilogue for up to this many row tiles, with four lanes for each.
inline constexpr int kGemvFinishedTiles = 8;
// For a matrix with a column order, a worker thread permutes up to this many 16-byte pieces of x.
inline constexpr int kGemvOrderedRuns = 4;

// The limits for an MoE layer. Each token reads its experts for itself, and L2 serves those that
// tokens share.
inline constexpr int kMaxGemvExperts = 256, kMaxGemvTokens = 8;

// The depths for which a worker's ring is compiled. A stage holds two tiles.
inline constexpr int kGemvStages[] = {5, 3, 2};

// A block computes `row_tiles` tiles of rows, over all the columns, for one row of the output. Its
// workers form a grid. The `row_warps` take the row tiles in turn. Each of the `column_warps` sums
// one part of a row: a segment or, for Routed::kReduced, a segment of one pick. The number of
// segments is a power of two, and each output takes `row_blocks` blocks.
struct GemvPlan {
  int row_warps, column_warps, segments;
  int stages;
  int row_tiles;
  int row_blocks, outputs;  // An output is a token or, for Routed::kSelected, an assignment.
  int grid;  // This is the SM count (see SmSharing). Blocks past blocks() only prefetch.
  int shared_bytes;

  NIBBLE_HD int blocks() const { return row_blocks * outputs; }
  NIBBLE_HD int worker_threads() const { return row_warps * column_warps * 32; }

  // Whether the kernel can put x into the matrix's column order while it stages x.
  bool CanReorderInput(const TiledMatrix& matrix) const {
    return matrix.kernel_format().gemv_reorders() &&
           matrix.columns <= 8 * kGemvOrderedRuns * worker_threads();
  }
};

// The sizes of the regions of a block's shared memory. They follow the table, in this order.
struct GemvBytes {
  int x, rings, sums;
  int tile;  // The room for one tile in a ring.

  GemvBytes(const GemvPlan& plan, const TiledMatrix& matrix)
      : x(plan.column_warps / plan.segments * matrix.column_tiles() * kTileColumns * sizeof(Bf16)),
        rings(plan.row_warps * plan.column_warps * plan.stages * 2 * matrix.format.tile_bytes()),
        sums(plan.row_tiles * plan.column_warps * kTileRows * sizeof(float)),
        tile(matrix.format.tile_bytes()) {}
};

// Returns the plans with this many segments, or with any number if `segments` is 0. There are none
// unless the GPU's kernels take halves of an SM.
std::vector<GemvPlan> GemvCandidates(const TiledMatrix& matrix, const ExpertWork& work,
                                     int segments, const GpuLimits& limits);
std::optional<GemvPlan> PlanGemv(const TiledMatrix& matrix, const ExpertWork& work, int segments,
                                 const GpuLimits& limits);

}  // namespace nibble::cuda
