// Which part of a matrix product a block computes.
#pragma once

#include "kernels/cuda/matmul/gemm.h"

#include "kernels/cuda/arch/ptx.cuh"

namespace nibble::cuda {

struct GemmLaunch {
  Gemm gemm;
  GemmPlan plan;
  int x_pitch;
  float4* mailboxes;

  static GemmLaunch Of(const Queue& queue, const Gemm& gemm, const GemmPlan& plan) {
    return {gemm, plan, gemm.matrix.column_tiles() * kTileColumns, queue.mailboxes};
  }
};

struct BlockShare {
  int piece, split;  // A piece is a block of rows and tokens; its splits are neighbours.
  int first_unit;
  int first_segment;
  int first_token, tokens;  // Of the output. A block with no tokens has nothing to do.
  int matrix;
};

// Some of one expert's sorted assignments.
struct ExpertRun {
  int expert, first, tokens;
  int all_runs;  // Of all experts.
};

// Each expert's assignments are cut into the fewest runs of at most `length`, about equally long.
// Returns the one with this index, which has no tokens past the last. Whole warps call it.
__device__ inline ExpertRun FindRun(const ExpertRoutes& routes, int index, int length) {
  constexpr int kEach = 4;  // Experts that a lane takes at a time.
  ExpertRun found{};
  int within = 0;
#pragma unroll 1
  for (int first = 0; first < routes.experts; first += 32 * kEach) {
    const int mine = first + LaneIndex() * kEach;
    int offsets[kEach + 1], counts[kEach], runs = 0;
#pragma unroll
    for (int i = 0; i <= kEach; ++i) {
      offsets[i] = __ldcg(routes.offsets + min(mine + i, routes.experts));
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      runs += counts[i] = CeilDiv(offsets[i + 1] - offsets[i], length);
    }
    const int end = found.all_runs + LanePrefixSum(runs);
#pragma unroll
    for (int i = 0, run = index - (end - runs); i < kEach; run -= counts[i++]) {
      if (run < 0 || run >= counts[i]) continue;
      found = {mine + i, offsets[i], offsets[i + 1] - offsets[i]};
      within = run;
    }
    found.all_runs = __shfl_sync(kAllLanes, end, 31);
  }
  const auto take = [](int value) { return __reduce_max_sync(kAllLanes, value); };
  found = {take(found.expert), take(found.first), take(found.tokens), found.all_runs};
  if (found.tokens <= length) return found;
  const int granule = length > 64 ? 32 : min(length, 16);  // It divides `length`.
  const int each = CeilDiv(found.tokens, CeilDiv(found.tokens, length) * granule) * granule;
  const int skipped = take(within) * each;
  return {found.expert, found.first + skipped, min(each, found.tokens - skipped), found.all_runs};
}

// One warp works out the block's share, and the row of x that each of its tokens reads.
template <int kOctets>
__device__ void FindShare(const GemmLaunch& launch, BlockShare& found, int* x_rows) {
  constexpr int kTokens = 8 * kOctets;
  const GemmPlan& plan = launch.plan;
  const ExpertRoutes& routes = launch.gemm.routes;

  BlockShare share{};
  share.piece = blockIdx.x / plan.splits;
  share.split = blockIdx.x % plan.splits;
  int first_x_row;
  if (routes.routed == Routed::kNo) {
    // Tokens vary fastest, so that blocks which run together read the same weights.
    share.first_unit = share.piece / plan.token_blocks * plan.row_warps;
    share.first_segment = share.split * plan.column_warps;
    first_x_row = share.first_token = share.piece % plan.token_blocks * kTokens;
    share.tokens = min(kTokens, launch.gemm.tokens - share.first_token);
  } else {
    // Rows vary fastest, so that the blocks with nothing to do come last.
    const int index = share.piece / plan.row_blocks;
    share.first_unit = share.piece % plan.row_blocks * plan.row_warps;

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
