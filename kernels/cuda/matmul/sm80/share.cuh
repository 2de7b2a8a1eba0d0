// Which part of a product a block of the mma.sync kernel computes.
#pragma once

#include "kernels/cuda/matmul/expert_runs.cuh"
#include "kernels/cuda/matmul/gemm.h"

namespace nibble::cuda {

struct MmaLaunch {
  MmaPlan plan;
  int x_pitch;
  float4* mailboxes;
  Gemm gemm;
};

struct BlockShare {
  int work_tile, split;  // The splits of one work tile are neighbouring blocks.
  int first_supertile;
  int first_segment;
  int first_token, tokens;  // These are rows of the output. A block with none has nothing to do.
  int matrix;               // The index of the expert's matrix.
};

// One warp works out the block's share, and the row of x that each of its tokens reads.
template <int kTokenTiles>
__device__ void FindShare(const MmaLaunch& launch, BlockShare& found, int* x_rows) {
  constexpr int kTokens = 8 * kTokenTiles;
  const MmaPlan& plan = launch.plan;
  const ExpertRoutes& routes = launch.gemm.routes;

  BlockShare share{};
  share.work_tile = blockIdx.x / plan.splits;
  share.split = blockIdx.x % plan.splits;
  int first_x_row;
  if (routes.routed == Routed::kNo) {
    // Tokens vary fastest, so that blocks which run together read the same weights.
    share.first_supertile = share.work_tile / plan.token_blocks * plan.row_warps;
    share.first_segment = share.split * plan.column_warps;
    first_x_row = share.first_token = share.work_tile % plan.token_blocks * kTokens;
    share.tokens = min(kTokens, launch.gemm.tokens - share.first_token);
  } else {
    // Rows vary fastest, so that the blocks with nothing to do come last.
    const int index = share.work_tile / plan.row_blocks;
    share.first_supertile = share.work_tile % plan.row_blocks * plan.row_warps;

    if (routes.routed == Routed::kGrouped) {
      const ExpertRun run = FindRun(routes, index, kTokens);
      share.matrix = run.expert;
      share.tokens = run.tokens;
      first_x_row = share.first_token = run.first;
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
