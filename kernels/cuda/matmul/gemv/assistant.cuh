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
  // Whatever follows the wait delays the loads of the weights.
  const int picks = Opaque(reduces ? top_k : share.pick < top_k ? share.pick + 1 : 0);
  const float* scores = Opaque(routes.scores + share.token * routes.experts);
  if (routes.need_pdl_wait()) {
    PdlWait();
    PdlLaunchDependents();
  }
  const TopExperts<kEach> top(scores, routes.experts - routes.has_shared, picks, routes.has_shared);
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

// The assistant's work is this and then Assist. It joins every barrier, though it needs no x,
// because compute-sanitizer's racecheck loses track of a warp that skips one.
__device__ __forceinline__ void FindAnyRoutes(const GemvLaunch& launch, const GemvShare& share,
                                              GemvNotes& notes) {
  const ExpertRoutes& routes = launch.gemm.routes;
  if (routes.routed == Routed::kNo) return;
  if (routes.experts - routes.has_shared <= 128) {
    FindRoutes<4>(launch, share, notes);
  } else {
    FindRoutes<kMaxGemvExperts / 32>(launch, share, notes);
  }
}

// Does the rest of the assistant's work up to GemvSums::AddUp, and fetches the operands of `mine`.
__device__ __forceinline__ void Assist(const Gemm& gemm, const GemvShare& share, GemvNotes& notes,
                                       GemvRows& mine) {
  const WarpNormScale norm(gemm, share.token);
  if (gemm.x_readable_signal != nullptr) {
    AwaitSignal(gemm.x_readable_signal);
    SyncThreadsAt<0>(blockDim.x);  // The signal has come.
    PdlLaunchDependents();
  }
  SyncThreadsAt<0>(blockDim.x);  // x has arrived.
  PdlWait();
  mine.operands = mine.rows.Fetch(share.output);
  const float scale = norm.Compute();
  if (LaneIndex() == 0) notes.norm_scale = scale;
  // Any sooner, the prefetch would hold up the loads that this kernel and the previous one are
  // waiting for.
  FetchAhead(gemm.lookahead);
}

}  // namespace nibble::cuda
