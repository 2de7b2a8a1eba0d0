// Which part of a matrix product a block computes.
#pragma once

#include "kernels/cuda/gemm.h"
#include "kernels/cuda/ptx.cuh"

namespace nibble::cuda {

struct GemmLaunch {
  Gemm gemm;
  GemmPlan plan;
  int x_pitch;
  float4* split_sums;
  unsigned* arrivals;
};

struct BlockShare {
  int piece, split;  // A piece is a block of rows and tokens; its splits are neighbours.
  int first_unit;
  int first_tile, end_tile;
  int first_token, tokens;  // Of the output. A block with no tokens has nothing to do.
  int matrix;
};

// Finds the expert and the run of sorted assignments of a grouped product's block of tokens.
// Whole warps call it.
__device__ inline int FindRun(const ExpertRoutes& routes, int index, int length,
                              BlockShare& share) {
  constexpr int kEach = 4;  // Experts that a lane takes at a time.
  for (int first = 0; first < routes.experts; first += 32 * kEach) {
    const int mine = first + LaneIndex() * kEach;
    int offsets[kEach + 1], runs = 0;
#pragma unroll
    for (int i = 0; i <= kEach; ++i)
      offsets[i] = __ldcg(routes.offsets + min(mine + i, routes.experts));
#pragma unroll
    for (int i = 0; i < kEach; ++i) runs += CeilDiv(offsets[i + 1] - offsets[i], length);
    const int end = LanePrefixSum(runs);
    if (const unsigned reached = __ballot_sync(kAllLanes, index < end)) {
      int expert = 0, start = 0, stop = 0;
#pragma unroll
      for (int i = 0, run = index - (end - runs); i < kEach; ++i) {
        if (run >= 0) {
          expert = mine + i;
          start = offsets[i] + run * length;
          stop = offsets[i + 1];
        }
        run -= CeilDiv(offsets[i + 1] - offsets[i], length);
      }
      const int lane = __ffs(reached) - 1;
      share.first_token = __shfl_sync(kAllLanes, start, lane);
      share.tokens = min(length, __shfl_sync(kAllLanes, stop, lane) - share.first_token);
      return __shfl_sync(kAllLanes, expert, lane);
    }
    index -= __shfl_sync(kAllLanes, end, 31);
  }
  share.tokens = 0;
  return 0;
}

// One warp works out the block's share, and the row of x that each of its tokens reads.
template <int kOctets>
__device__ void FindShare(const GemmLaunch& launch, BlockShare& found, int* x_rows) {
  constexpr int kTokens = 8 * kOctets;
  const GemmPlan& plan = launch.plan;
  const ExpertRoutes& routes = launch.gemm.routes;
  const int tiles = launch.gemm.matrix.column_tiles();
  BlockShare share{};
  share.piece = blockIdx.x / plan.splits;
  share.split = blockIdx.x % plan.splits;
  int first_x_row;
  if (routes.routed == Routed::kNo) {
    // Tokens vary fastest, so that blocks which run together read the same weights.
    share.first_unit = share.piece / plan.token_blocks * plan.row_warps;
    share.first_tile = share.split * tiles / plan.splits;
    share.end_tile = (share.split + 1) * tiles / plan.splits;
    first_x_row = share.first_token = share.piece % plan.token_blocks * kTokens;
    share.tokens = min(kTokens, launch.gemm.tokens - share.first_token);
  } else {
    // Rows vary fastest, so that the blocks with nothing to do come last.
    const int index = share.piece / plan.row_blocks;
    share.first_unit = share.piece % plan.row_blocks * plan.row_warps;
    share.end_tile = tiles;
    if (routes.routed == Routed::kGrouped) {
      share.matrix = FindRun(routes, index, kTokens, share);
      first_x_row = share.first_token;
    } else {
      const int assignment = index * plan.splits + share.split;
      share.matrix = __ldcg(routes.selected + assignment);
      share.first_token = index;
      share.tokens = 1;
      first_x_row = routes.x_by_token ? assignment / routes.top_k : assignment;
    }
    if (routes.indices != nullptr) share.matrix = routes.indices[share.matrix];
    if (share.matrix < 0) share.tokens = 0;
  }
  const bool gathers = routes.routed == Routed::kGrouped && routes.x_by_token;
#pragma unroll
  for (int i = LaneIndex(); i < kTokens; i += 32) {
    const int row = first_x_row + i;
    x_rows[i] = i >= share.tokens ? 0 : gathers ? __ldcg(routes.sources + row) : row;
  }
  if (LaneIndex() == 0) found = share;
}

}  // namespace nibble::cuda
