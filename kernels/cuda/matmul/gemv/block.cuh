// What the warps of a GEMV block have in common: its parameters, its shared memory and its share of
// the product.
#pragma once

#include "kernels/cuda/matmul/gemm.h"

namespace nibble::cuda {

struct GemvLaunch {
  GemvPlan plan;
  GemvBytes bytes;
  Gemm gemm;
};

// The addresses of the regions of a block's dynamic shared memory.
struct GemvMemory {
  uint32_t table;  // The pair table, if the scheme has one.
  uint32_t x;      // [pick][columns] bf16. Only kReduced has more than one pick here.
  uint32_t rings;  // [worker][stage][2] tiles
  uint32_t sums;   // [row tile][part][16 rows] fp32

  __device__ GemvMemory(const GemvBytes& bytes, uint32_t shared, int table_bytes)
      : table(shared), x(shared + table_bytes), rings(x + bytes.x), sums(rings + bytes.rings) {}
};

// The block's share of the product is `tiles` row tiles of the matrix, from `first_tile` on, for
// row `output` of y. That row belongs to `token` and, for kSelected, to its pick `pick`, which is
// otherwise 0.
struct GemvShare {
  int output, token, pick;
  int first_tile, tiles;

  GemvShare() = default;
  __device__ explicit GemvShare(const GemvLaunch& launch) {
    const ExpertRoutes& routes = launch.gemm.routes;
    const GemvPlan& plan = launch.plan;
    const int picks = routes.routed == Routed::kSelected ? routes.top_k : 1;
    output = blockIdx.x / plan.row_blocks;
    token = output / picks;
    pick = output % picks;
    first_tile = blockIdx.x % plan.row_blocks * plan.row_tiles;
    tiles = min(plan.row_tiles, CeilDiv(launch.gemm.matrix.rows, kTileRows) - first_tile);
  }
};

// What the assistant finds out for the other warps, in static shared memory.
struct GemvNotes {
  int experts[kMaxGemvWorkers];                // The expert of each of the block's picks.
  alignas(16) float weights[kMaxGemvWorkers];  // The routing weight of each part's pick.
  float norm_scale;
  GemvShare share;  // The mixed kernels have no registers for it while they multiply.
};

}  // namespace nibble::cuda
