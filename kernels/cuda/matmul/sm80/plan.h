// The launch plans of the mma.sync kernel.
#pragma once

#include <optional>
#include <vector>

#include "kernels/cuda/launch/gpu_limits.h"
#include "kernels/cuda/matmul/routes.h"
#include "kernels/cuda/weights/tiles.h"

namespace nibble::cuda {

inline constexpr int kMaxMmaWarps = 8;

// The depth of the ring in shared memory. A table or wide codes leave room for fewer stages.
NIBBLE_HD constexpr int StagesFor(TileFormat format) {
  return !format.uses_table() && format.bits <= 4 ? 5 : 4;
}

// How many blocks have room in an SM's registers.
NIBBLE_HD constexpr int BlocksThatFit(TileFormat format, int token_tiles) {
  if (token_tiles == 1 && format.bits <= 4) return 3;
  return token_tiles < 8 || (token_tiles == 8 && format.bits == 4 && format.groups == 1) ? 2 : 1;
}

// A block computes a work tile of `row_warps` supertiles of rows by `token_tiles` tiles of 8
// tokens. Each of its `column_warps` takes one segment, and `splits` blocks share the work tile, so
// there are column_warps * splits segments. They are added within each block and then across the
// blocks, which is from left to right only if one of the two numbers is 1.
//
// For Routed::kReduced the splits are a token's picks instead, and each has all the segments.
struct MmaPlan {
  int token_tiles, row_warps, column_warps, splits, segments;
  int grid;  // Blocks beyond blocks() only hold their SM's place: see SmSharing.
  int row_blocks, token_blocks;  // The work tiles along each side of the output.
  int token_lines;               // The lines of activations that a stage has for each column warp.
  int stage_bytes, shared_bytes;
  int supertile_bytes;  // The room for each warp's weights in a stage.

  NIBBLE_HD int blocks() const { return row_blocks * token_blocks * splits; }
  NIBBLE_HD int threads() const { return row_warps * column_warps * 32; }
  // The floats between tokens in the buffer of sums. The 4 spread a warp's stores over the banks.
  NIBBLE_HD int sums_pitch() const { return row_warps * kSupertileRows + 4; }
  // The number of a block's fp32 sums, which go through mailboxes if there are several splits.
  int block_sums() const { return row_warps * kSupertileRows * token_lines; }
};

// The sums of 16 token tiles take 130 KB of shared memory on their way out.
inline bool HasRoomFor16TokenTiles(const GpuLimits& limits) {
  return limits.block_shared_bytes >= 140 << 10;
}

// Returns the unrouted plans with this many token tiles that add `segments` from left to right, or
// all of them if `segments` is 0.
std::vector<MmaPlan> MmaCandidates(const TiledMatrix& matrix, int tokens, int token_tiles,
                                   int segments, const GpuLimits& limits);
// Returns the MmaCandidates for the most token tiles that have any.
std::vector<MmaPlan> WidestMmaCandidates(const TiledMatrix& matrix, int tokens, int segments,
                                         const GpuLimits& limits);
// Estimates the clocks on the busiest SM, only well enough to rank plans.
double EstimatedClocks(const MmaPlan& plan, const TiledMatrix& matrix, const GpuLimits& limits);

// Returns the segments that every product with an expert's `matrix` has in deterministic mode, on
// any kernel. Outside that mode it returns 0.
int FixedExpertSegments(const TiledMatrix& matrix, const GpuLimits& limits);
// Returns the segments of a routed product. They fix the order of its sums, so they depend on
// nothing that differs between the selected and the grouped kernels.
int ExpertSegments(const TiledMatrix& matrix, ExpertWork work, const GpuLimits& limits);

std::vector<MmaPlan> MmaExpertCandidates(const TiledMatrix& matrix, const ExpertWork& work,
                                         const GpuLimits& limits);
std::optional<MmaPlan> PlanMmaExperts(const TiledMatrix& matrix, const ExpertWork& work,
                                      const GpuLimits& limits);

}  // namespace nibble::cuda
