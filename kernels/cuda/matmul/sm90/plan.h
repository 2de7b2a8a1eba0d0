// The launch plans of the wgmma kernel. A GPU without wgmma has none.
#pragma once

#include <vector>

#include "kernels/cuda/launch/gpu_limits.h"
#include "kernels/cuda/matmul/epilogue.h"
#include "kernels/cuda/matmul/routes.h"
#include "kernels/cuda/weights/tiles.h"

namespace nibble::cuda {

enum class BlockSize {
  // A block takes half an SM's registers and shared memory, so that under PDL it overlaps with the
  // kernels around it. It has up to 64 tokens.
  kHalfSm,
  kWholeSm,  // A block has up to 256 tokens.
};

// A work tile is kWorkRows rows by up to `token_tiles` tiles of 8 tokens. It is shared by `splits`
// items, each of which sums segments / splits of its segments. The `grid` blocks go through all the
// items.
struct WgmmaPlan {
  int token_tiles;
  int grid;
  int shared_bytes;
  int splits, segments;
  BlockSize size;
  int row_blocks, token_blocks;  // The work tiles along each side of the output.
  int token_lines;               // The lines of activations in a stage, which is 8 * token_tiles.
  int stage_bytes, stages;
  int band;      // The token blocks that are worked on together, so that their x stays in L2.
  int lines_at;  // This is StageLinesAt.
  // With 2, pairs of blocks take neighbouring rows of the same tokens, and share each read of x.
  int cluster = 1;
  bool fp8 = false;  // Whether x is what LaunchRoundToFp8 makes of it.

  // In an unrouted product, the token blocks from number `wide_blocks` on have `narrowing` fewer
  // tokens than token_lines, so that the last is not left with only a few.
  int wide_blocks = 0, narrowing = 0;

  NIBBLE_HD int FirstToken(int token_block) const {
    return token_block * token_lines -
           (token_block > wide_blocks ? token_block - wide_blocks : 0) * narrowing;
  }
  NIBBLE_HD int items() const { return row_blocks * token_blocks * splits; }
};

// Returns the unrouted plans with this many segments, or with any number if `segments` is 0.
std::vector<WgmmaPlan> WgmmaCandidates(const TiledMatrix& matrix, int tokens, int segments,
                                       const GpuLimits& limits, bool fp8 = false);
// Estimates the clocks on the busiest SM, only well enough to rank plans.
double EstimatedClocks(const WgmmaPlan& plan, const TiledMatrix& matrix, const GpuLimits& limits);

std::vector<WgmmaPlan> GroupedWgmmaCandidates(const TiledMatrix& matrix, const ExpertWork& work,
                                              const GpuLimits& limits);
WgmmaPlan PlanGroupedWgmma(const TiledMatrix& matrix, const ExpertWork& work, int segments,
                           const GpuLimits& limits, bool fp8 = false);

// Whether WorkFinisher::StoreLines or AddLines, the fast forms of the epilogue, do all that this
// one asks.
bool CanStoreLines(const Epilogue& epilogue, int rows, BlockSize size);

}  // namespace nibble::cuda
