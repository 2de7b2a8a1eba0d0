// The last warp of a GEMV block, which does all that needs no weights: the top-k, the norm scale,
// the epilogue's loads and the prefetch into L2.
#pragma once

#include "kernels/cuda/matmul/gemv/sums.cuh"
#include "kernels/cuda/matmul/lookahead.cuh"
#include "kernels/cuda/matmul/norm_scales.cuh"
#include "kernels/cuda/matmul/top_experts.cuh"

namespace nibble::cuda {

// Runs the router's top-k for the block's token, only as far as the block needs it. Every block
// does this for itself, which saves a launch. A lane holds the scores of kEach experts.
template <int kEach>
__device__ __forceinline__ void FindRoutes(const GemvLaunch& launch, const GemvShare& share,
                                           GemvNotes& notes) {
  const ExpertRoutes& routes = launch.gemm.routes;
  const int lane = LaneIndex();
  const bool reduces = routes.routed == Routed::kReduced;
  const int top_k = routes.top_k - routes.has_shared;
  const TopExperts<kEach> top(routes.scores + share.token * routes.experts,
                              routes.experts - routes.has_shared,
                              reduces              ? top_k
                              : share.pick < top_k ? share.pick + 1
                                                   : 0,
                              routes.has_shared);
  if (lane >= share.pick && lane - share.pick < kMaxGemvWorkers)
    notes.experts[lane - share.pick] = top.expert();
  SyncThreadsAt<0>(blockDim.x);  // The routes are known.
  if (reduces) {
    const float scale = routes.weights != nullptr ? routes.weights[top.expert()] : 1;
    const float weight =
        __shfl_sync(kAllLanes, top.Weight(routes.renormalize) * scale, lane / launch.plan.segments);
    if (lane < kMaxGemvWorkers) notes.weights[lane] = weight;
  } else if (share.first_tile == 0 && lane == share.pick) {
    routes.chosen[share.output] = top.expert();
  }
}

// Does the assistant's work, which ends before GemvSums::AddUp, and returns this thread's rows for
// the epilogue. The assistant joins every barrier, though it needs no x, because
// compute-sanitizer's racecheck loses track of a warp that skips one.
__device__ __forceinline__ GemvRows Assist(const GemvLaunch& launch, const GemvShare& share,
                                           GemvNotes& notes) {
  const Gemm& gemm = launch.gemm;
  const ExpertRoutes& routes = gemm.routes;
  const int lane = LaneIndex();
  if (routes.need_pdl_wait()) {
    PdlWait();
    PdlLaunchDependents();
  }
  if (routes.routed != Routed::kNo) {
    if (routes.experts - routes.has_shared <= 128) {
      FindRoutes<4>(launch, share, notes);
    } else {
      FindRoutes<kMaxGemvExperts / 32>(launch, share, notes);
    }
  }
  // This loads the epilogue's constants, which no kernel writes, so it may precede the PDL wait.
  GemvRows mine(gemm, share, notes, 0);
  if (gemm.x_readable_signal != nullptr) {
    AwaitSignal(gemm.x_readable_signal);
    SyncThreadsAt<0>(blockDim.x);  // The signal has come.
    PdlLaunchDependents();
  }
  SyncThreadsAt<0>(blockDim.x);  // x has arrived.
  PdlWait();
  mine.operands = mine.rows.Fetch(share.output);
  if (gemm.norm.squares != nullptr) {
    ComputeNormScales<1>(
        gemm, 1, [&](int) { return share.token; }, lane, 32, &notes.norm_scale);
  } else if (lane == 0) {
    notes.norm_scale = 1;
  }
  // Any sooner, the prefetch would hold up the loads that this kernel and the previous one are
  // waiting for.
  FetchAhead(gemm.lookahead);
  return mine;
}

}  // namespace nibble::cuda
