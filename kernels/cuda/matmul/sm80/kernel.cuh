// The QMM on mma.sync and cp.async, which every GPU from Ampere on has. The weights are the
// instruction's 16-row operand, and the tokens its 8-column one.
//
// A block computes one work tile, or one split of it: see MmaPlan. Each of its warps takes one
// supertile of rows and one segment, for all the block's tokens.
//
// 1. One warp finds the block's rows, tokens and expert (share.cuh).
// 2. Each warp starts to load its weights. After the PDL wait it starts on the activations too.
// 3. In each step a warp dequantizes one supertile, and multiplies it by every token tile
//    (pipeline.cuh).
// 4. The sums go through shared memory, where the segments are added up, and through mailboxes if
//    several blocks share them. Then the epilogue runs (finish.cuh).
#pragma once

#include "kernels/cuda/launch/launch.cuh"
#include "kernels/cuda/matmul/dispatch.h"
#include "kernels/cuda/matmul/lookahead.cuh"
#include "kernels/cuda/matmul/norm_scales.cuh"
#include "kernels/cuda/matmul/sm80/finish.cuh"
#include "kernels/cuda/matmul/sm80/pipeline.cuh"

namespace nibble::cuda {

// Leaves a warp's sums in `buffer`, as [column warp][token][row]. The buffer overwrites the ring.
template <int kTokenTiles>
__device__ void StoreSums(const MmaPlan& plan, const float (&sums)[2][kTokenTiles][4],
                          float* buffer) {
  const int pitch = plan.sums_pitch(), lane = LaneIndex(), warp = threadIdx.x / 32;
  float* mine = buffer + (warp / plan.row_warps * 8 * kTokenTiles + lane % 4 * 2) * pitch +
                warp % plan.row_warps * kSupertileRows + lane / 4;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 8 * kTokenTiles; ++i) {
    mine[(i / 8 * 8 + i % 2) * pitch + i % 8 / 2 * 8] = sums[i / 4 % 2][i / 8][i % 4];
  }
}

// Blackwell's code takes a few more registers, and would spill in the tightest kernels.
constexpr int LeastBlocks(TileFormat format, int token_tiles) {
#if __CUDA_ARCH__ >= 1000
  if (token_tiles == 8 || format.bits == 8) return 1;
#endif
  return BlocksThatFit(format, token_tiles);
}

template <class Tiles, int kTokenTiles>
__global__ void __launch_bounds__(kMaxMmaWarps * 32, LeastBlocks(Tiles::kFormat, kTokenTiles))
    MmaKernel(const __grid_constant__ MmaLaunch launch) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ BlockNotes<kTokenTiles> notes;
  BlockShare& share = notes.share;
  int* const x_rows = notes.x_rows;
  // Routes say which weights to load, so the table is all that can be done while waiting for them.
  const ExpertRoutes& routes = launch.gemm.routes;
  const bool awaits_routes = routes.need_pdl_wait();
  if (awaits_routes) {
    BuildAnyTable<Tiles>(launch.gemm.matrix, shared);
    PdlWait();
  }
  PdlLaunchDependents();
  if (WarpIndex() == blockDim.x / 32 - 1) FetchAhead(launch.gemm.lookahead);
  if (blockIdx.x >= launch.plan.blocks()) return PdlWait();
  if (threadIdx.x < 32) FindShare<kTokenTiles>(launch, share, x_rows);
  __syncthreads();
  if (share.tokens == 0) return PdlWait();

  WarpPipeline<Tiles, kTokenTiles> pipeline(launch, share, x_rows, shared);
  pipeline.StartWeights();

  if (threadIdx.x < launch.plan.row_warps * kSupertileRows) {
    FourRowEpilogue::Prefetch(launch.gemm, share.first_supertile * kSupertileRows + threadIdx.x,
                              share.matrix);
  }
  if (!awaits_routes && BuildAnyTable<Tiles>(launch.gemm.matrix, shared)) __syncthreads();

  PdlWait();
  pipeline.StartActivations();

  if (routes.routed == Routed::kReduced && threadIdx.x < routes.top_k) {
    CopyWordAsync(SharedAddress(notes.pick_weights + threadIdx.x),
                  routes.weights + share.first_token * routes.top_k + threadIdx.x);
  }
  // The time for one token tile is mostly latency, and its kernel has registers to spare. So that
  // kernel starts the epilogue's loads before it multiplies.
  using Finisher = BlockFinisher<kTokenTiles>;
  auto early = [&] {
    if constexpr (kTokenTiles == 1)
      return Finisher(launch, notes);
    else
      return nullptr;
  }();
  if (launch.gemm.norm.squares != nullptr) {
    ComputeNormScales<kTokenTiles == 1 ? 1 : 2>(
        launch.gemm, share.tokens, [&](int token) { return x_rows[token]; }, threadIdx.x,
        blockDim.x, notes.norm_scales);
  }
  float sums[2][kTokenTiles][4] = {};
  pipeline.Run(sums);
  StoreSums(launch.plan, sums, reinterpret_cast<float*>(shared));
  AwaitAllCopies();
  if constexpr (kTokenTiles == 1) {
    early.Run(reinterpret_cast<float*>(shared));
  } else {
    Finisher(launch, notes).Run(reinterpret_cast<float*>(shared));
  }
}

template <>
struct Launcher<MmaPlan> {
  template <int kIndex>
  static cudaError_t Run(const Queue& queue, const Gemm& gemm, const MmaPlan& plan) {
    using Tiles = TilesOf<kIndex>;
    const MmaLaunch launch{plan, gemm.x_pitch(), queue.mailboxes, gemm};
    const Grid grid{dim3(plan.grid), plan.threads(), plan.shared_bytes};
    switch (plan.token_tiles) {
      case 1:
        return Launch<MmaKernel<Tiles, 1>>(queue, grid, launch);
      case 2:
        return Launch<MmaKernel<Tiles, 2>>(queue, grid, launch);
      case 4:
        return Launch<MmaKernel<Tiles, 4>>(queue, grid, launch);
      case 8:
        return Launch<MmaKernel<Tiles, 8>>(queue, grid, launch);
      case 16:
        return Launch<MmaKernel<Tiles, 16>>(queue, grid, launch);
    }
    return cudaErrorInvalidValue;
  }
};

}  // namespace nibble::cuda
