// The GEMV: y = x W^T for one token, or for a few that each read their own experts.
//
// The grid has one block on each SM. A block owns some row tiles over all the columns, so no block
// needs another. Its warps are up to 16 workers (worker.cuh) and one assistant (assistant.cuh).
// With 2 row warps and 4 segments, each of the block's tiles goes to the worker with this number:
//
//     column tile    0  1  2  3  4  5  6  7 ...
//     row tile 0     0  1  2  3  0  1  2  3
//     row tile 1     4  5  6  7  4  5  6  7
//     row tile 2     0  1  2  3  0  1  2  3
//
// 1. Before the PDL wait, each worker fills a ring of its own with its first tiles, by cp.async.
// 2. After the wait, the workers copy x to shared memory, and the block meets at a barrier.
// 3. Each worker streams its tiles through its ring, dequantizes them in registers, and multiplies
//    them with mma.m16n8k16. The instruction has room for eight tokens and gets only one, but it
//    rounds as the QMM kernels do. No warp waits for another. Meanwhile the assistant works out the
//    norm scale and fetches the epilogue's operands.
// 4. The block meets again. One thread for each row adds up that row's segments from left to right
//    (sums.cuh), and then the epilogue runs. In a block of few rows the assistant does both alone.
//
// Apart from the time to read the weights, the kernel's cost is the latency after the wait, so
// whatever can be done before the wait is done there. Three kinds of product change the order
// above:
//
// - An MoE gate/up product waits first, since its assistant needs the router's scores to find the
//   top-k, and only then do the workers know which weights to load.
// - An MoE down product finds the top-k again before step 1. It need not wait for the scores,
//   because the gate/up product did so before it released this kernel.
// - A product beside LoRA adapters waits for their signal in step 2, and does its PDL wait after
//   step 3.
#pragma once

#include "kernels/cuda/launch/launch.cuh"
#include "kernels/cuda/matmul/dispatch.h"
#include "kernels/cuda/matmul/gemv/assistant.cuh"
#include "kernels/cuda/matmul/gemv/sums.cuh"
#include "kernels/cuda/matmul/gemv/worker.cuh"

namespace nibble::cuda {

// Runs steps 1 to 3 for a worker warp. Its barriers must match those of FindAnyRoutes and Assist,
// one for one.
template <class Tiles, int kDepth>
__device__ __forceinline__ void Work(const GemvLaunch& launch, const GemvShare& share,
                                     const GemvNotes& notes, const GemvMemory& memory) {
  const ExpertRoutes& routes = launch.gemm.routes;
  constexpr bool kReorders = Tiles::kFormat.gemv_reorders();
  GemvWorker<Tiles, kDepth> worker(launch, share, memory);
  if (routes.need_pdl_wait()) {
    PdlWait();
    PdlLaunchDependents();
    worker.StartX();
  }
  if (routes.routed != Routed::kNo) SyncThreadsAt<0>(blockDim.x);  // The routes are known.
  worker.StartWeights(routes.routed != Routed::kNo ? notes.experts[worker.pick()] : 0);
  if (routes.need_pdl_wait()) {
    AwaitCopiesBut<kDepth>();  // The group of x is older than those of the weights.
  } else if (kReorders && launch.gemm.column_order != nullptr) {
    worker.AwaitXInOrder(share.token);
  } else {
    if (launch.gemm.x_readable_signal != nullptr) {
      SyncThreadsAt<0>(blockDim.x);  // The assistant has seen the signal.
      PdlLaunchDependents();
    } else {
      PdlWait();
    }
    worker.StartX();
    // The group of x is the youngest, so this waits for the ring's first weights too.
    AwaitCopiesBut<0>();
  }
  SyncThreadsAt<0>(blockDim.x);  // x has arrived.
  worker.Run();
  if (launch.gemm.x_readable_signal != nullptr) PdlWait();
}

template <class Tiles, int kDepth>
__global__ void __launch_bounds__((kMaxGemvWorkers + 1) * 32, 2)
    GemvKernel(const __grid_constant__ GemvLaunch launch) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ GemvNotes notes;
  const Gemm& gemm = launch.gemm;
  const bool assists = WarpIndex() == launch.plan.worker_threads() / 32;
  const bool idles = blockIdx.x >= launch.plan.blocks();
  // A block that waits for routes or for the signal lets the next kernel start only after that.
  if (!gemm.routes.need_pdl_wait() && (idles || gemm.x_readable_signal == nullptr))
    PdlLaunchDependents();
  if (idles) {
    PdlWait();
    if (assists) FetchAhead(gemm.lookahead);
    return;
  }
  if (BuildAnyTable<Tiles>(gemm.matrix, shared)) __syncthreads();
  GemvShare share(launch);
  const GemvMemory memory(launch.bytes, SharedAddress(shared), Tiles::TableBytes(gemm.matrix));
  const GemvSums sums(launch, share, memory.sums);
  if (assists) {
    if (Tiles::kMixed && LaneIndex() == 0) notes.share = share;
    FindAnyRoutes(launch, share, notes);
  } else {
    Work<Tiles, kDepth>(launch, share, notes, memory);
    if (Tiles::kMixed) share = notes.share;
    if (sums.by_assistant()) return __syncthreads();
  }
  // This loads the epilogue's constants, which no kernel writes, so it may precede the PDL wait.
  // If each branch made its own, nvcc could lose track of `gemm` being a parameter, and read its
  // fields from global memory.
  GemvRows mine(gemm, share, notes, assists ? 0 : WarpIndex() + 1);
  if (assists) {
    Assist(gemm, share, notes, mine);
  } else {
    mine.operands = mine.rows.Fetch(share.output);
  }
  // `own` is the address of the totals of lane 4g + t, for rows 2t, 2t + 1, 2t + 8 and 2t + 9.
  const uint32_t own = sums.At(min(mine.tile, share.tiles - 1), LaneIndex() % 4 * 2);
  const bool finishes = mine.first_tile < share.tiles;
  sums.AddUp(notes);
  if (!finishes) return;
  FourRowEpilogue::Sums totals;
  for (const int half : {0, 1})
    LoadShared<2>(reinterpret_cast<uint32_t*>(&totals[2 * half]), own + 8 * half * sizeof(float));
  mine.rows.FinishIf(true, share.output, totals, notes.norm_scale, mine.operands);
}

template <>
struct Launcher<GemvPlan> {
  template <int kIndex>
  static cudaError_t Run(const Queue& queue, const Gemm& gemm, const GemvPlan& plan) {
    using Tiles = TilesOf<kIndex>;
    const GemvLaunch launch{plan, {plan, gemm.matrix}, gemm};
    const Grid grid{dim3(plan.grid), plan.worker_threads() + 32, plan.shared_bytes,
                    gemm.routes.need_pdl_wait()};
    switch (plan.stages) {
      case kGemvStages[0]:
        return Launch<GemvKernel<Tiles, kGemvStages[0]>>(queue, grid, launch);
      case kGemvStages[1]:
        return Launch<GemvKernel<Tiles, kGemvStages[1]>>(queue, grid, launch);
      case kGemvStages[2]:
        return Launch<GemvKernel<Tiles, kGemvStages[2]>>(queue, grid, launch);
    }
    return cudaErrorInvalidValue;
  }
};

}  // namespace nibble::cuda
