// The QMM on Hopper's wgmma, for unrouted and grouped products. It is persistent and
// warp-specialized: a block stays on its SM, and goes through work tiles of 128 rows by up to 256
// tokens.
//
//     producer warpgroup            ring of stages           consumer warpgroups
//                                  +----------------+
//     weights, by TMA  ----------> | 8 tiles        | --> registers --> wgmma's A   0: rows 0-63
//     x, by TMA or cp.async  ----> | token lines    | ----------------> wgmma's B   1: rows 64-127
//                                  +----------------+
//
// 1. The producer (producer.cuh) chooses the block's next work tile. For each of its column tiles,
//    segment after segment, it waits for an empty stage and fills it (ring.cuh). It requests the
//    first weights before the PDL wait, and runs ahead into the next work tile during an epilogue.
// 2. Each consumer warp (consumer.cuh) takes one tile of the stage and dequantizes it in registers.
//    The weights are wgmma's 64-row operand, so they never return to shared memory. The tokens are
//    its N, and each work tile uses only the width that it needs.
// 3. Each segment is summed from zero. The block adds them to a running total or, under split-K,
//    leaves them in scratch memory for the splits to add up. Then the epilogue runs (finish.cuh).
//
// Warps 0 to 7 are the two consumers, and warps 8 to 11 the producer. The block's unit of work is
// an item, which is a work tile or, under split-K, one split's segments of it. Named barriers 1 and
// 2 belong to one consumer each, 3 to both, and 4 to the producer.
//
// The consumers do their PDL wait before their first item, with two exceptions. If a grouped
// product's routes are not readable early, the whole block waits before any weights are requested.
// Beside LoRA adapters the producer waits for their signal instead, and the consumers do their PDL
// wait after their first segment.
//
// The producer gives most of its registers to the consumers, with setmaxnreg. There is a whole-SM
// kernel and a half-SM one: see BlockSize. The inner loop is fragile, and
// docs/matmul.md says what to check after a change.
#pragma once

#include "kernels/cuda/launch/launch.cuh"
#include "kernels/cuda/matmul/dispatch.h"
#include "kernels/cuda/matmul/sm90/consumer.cuh"
#include "kernels/cuda/matmul/sm90/producer.cuh"

namespace nibble::cuda {

// The lean kernel declares more threads than it has, which caps its registers at 128 a thread.
template <class Tiles, int kTokenTiles>
__global__ void __launch_bounds__(kTokenTiles == kLeanTokenTiles ? 512 : kWgmmaThreads,
                                  kTokenTiles == kHalfSmTokenTiles ? 2 : 1)
    WgmmaKernel(const __grid_constant__ WgmmaLaunch launch) {
#if NIBBLE_HAS_WGMMA
  extern __shared__ __align__(1024) std::byte wgmma_shared[];
  constexpr bool kHalfSm = kTokenTiles == kHalfSmTokenTiles;
  auto& common = reinterpret_cast<WgmmaShared<kTokenTiles>&>(wgmma_shared[0]);
  const ExpertRoutes& routes = launch.gemm.routes;
  const bool grouped = routes.routed == Routed::kGrouped;
  const int cluster = ClusterSize<kTokenTiles>(launch.plan);
  if (threadIdx.x == 2 * kWarpgroupThreads) {
    for (int band = 0; band < (Tiles::kMixed ? launch.gemm.matrix.band_count : 1); ++band) {
      PrefetchTensorMap(launch.weights_maps[band]);
    }
    StageRing<Tiles, kTokenTiles> ring(launch, wgmma_shared);
    for (int stage = 0; stage < launch.plan.stages; ++stage, ring.Advance()) {
      // One thread arrives with the TMA's byte count. Where a warp copies the tokens, so does each
      // of its lanes.
      ring.full().Init(grouped && !MapsRuns<kTokenTiles>(launch) ? 1 + 32 : 1);
      ring.empty().Init(cluster * 2 * kWarpgroupThreads / 32);
    }
    Mbarrier{SharedAddress(&common.scales_are_ready)}.Init(kWarpgroupThreads - 32);
    FenceProxyAsync();
  }
  BuildAnyTable<Tiles>(launch.gemm.matrix, wgmma_shared + TableAt(kTokenTiles));
  if (grouped && !routes.readable_early) PdlWait();
  if (!RunsBesideAdapters<kTokenTiles>(launch)) PdlLaunchDependents();
  cluster > 1 ? SyncCluster() : __syncthreads();

  if (WarpIndex() >= 2 * kWarpgroupThreads / 32) {
    GiveUpRegisters<kHalfSm ? 32 : 40>();
    Producer<Tiles, kTokenTiles> producer(launch, common, wgmma_shared);
    grouped ? producer.LoadGrouped() : producer.LoadUnrouted();
  } else {
    TakeRegisters<kHalfSm ? 104 : kTokenTiles == kLeanTokenTiles ? 168 : 232>();
    if (!RunsBesideAdapters<kTokenTiles>(launch)) PdlWait();
    Consumer<Tiles, kTokenTiles>(launch, common, wgmma_shared, WarpIndex()).Run();
  }
#endif
}

template <class Tiles, int kTokenTiles>
cudaError_t LaunchWgmma(const Queue& queue, const Gemm& gemm, const WgmmaPlan& plan) {
  WgmmaLaunch launch{.plan = plan, .gemm = gemm};
  if (const cudaError_t error = PrepareWgmmaLaunch(queue, launch)) return error;
  const Grid grid{.blocks = dim3(plan.grid),
                  .threads = kWgmmaThreads,
                  .shared_bytes = plan.shared_bytes,
                  .cluster = plan.cluster};
  return Launch<WgmmaKernel<Tiles, kTokenTiles>>(queue, grid, launch);
}

template <>
struct Launcher<WgmmaPlan> {
  template <int kIndex>
  static cudaError_t Run(const Queue& queue, const Gemm& gemm, const WgmmaPlan& plan) {
    return plan.size == BlockSize::kWholeSm
               ? LaunchWgmma<TilesOf<kIndex>, kWholeSmTokenTiles>(queue, gemm, plan)
               : LaunchWgmma<TilesOf<kIndex>, kHalfSmTokenTiles>(queue, gemm, plan);
  }
};

}  // namespace nibble::cuda
