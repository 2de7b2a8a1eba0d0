// The blocks of the wgmma kernel and their shared memory, on which the kernel and its planner must
// agree.
//
//     WgmmaShared
//     pair table     if the matrix has one
//     stage 0        at a multiple of 1,024 bytes, the period of the TMA's swizzle
//       weights        kWorkSupertiles supertiles: one tile for each consumer warp
//       header         the `full` and `empty` mbarriers, and a WorkTile
//       activations    at StageLinesAt(): a line for each token
//     stage 1 ...
//
// A line is one token's 64 columns of x, which are 128 bytes, swizzled as wgmma expects them. A
// token tile is 8 tokens, which is the step of wgmma's N. With FP8 inputs a line has 128
// columns, and so a stage has two column tiles of weights.
#pragma once

#include <cstdint>

#include "kernels/cuda/weights/tiles.h"

namespace nibble::cuda {

// Two consumer warpgroups multiply 64 rows each, and one producer warpgroup loads.
inline constexpr int kWorkSupertiles = 4, kWorkRows = kWorkSupertiles * kSupertileRows;
static_assert(kBandRows % kWorkRows == 0);
inline constexpr int kWgmmaThreads = 384;

// The planner tries up to this many segments, unless its caller fixes their number.
inline constexpr int kMaxSegments = 8;

// The most token tiles of a work tile, in each of the two kernels.
inline constexpr int kHalfSmTokenTiles = 8, kWholeSmTokenTiles = 32;
// With FP8 inputs, up to this many take a whole-SM kernel with fewer registers. Its blocks can
// start beside the kernel that rounds those inputs, and load their weights meanwhile.
inline constexpr int kLeanTokenTiles = 16;
// The most with several segments, whose running total takes as many registers again as the sums.
inline constexpr int kSegmentedTokenTiles = 20;
// The mixed half-SM kernel has registers for a running total only up to this many. With more, each
// item must have one segment.
inline constexpr int kMixedTotalTokenTiles = 4;

// A kernel for up to `most` token tiles has an inner loop for each multiple of this step.
constexpr int TokenTileStep(int most) { return most == kHalfSmTokenTiles ? 2 : 4; }

// The TMA loads a sorted run in boxes of this many lines.
inline constexpr int kRunBoxLines = 8 * TokenTileStep(kWholeSmTokenTiles);

// Up to this many rows of x, each block works out the norm scales. With more, a launch before it
// does.
inline constexpr int kOwnNormTokens = 128;

// The epilogue transposes the sums of this many tokens at a time, with this pitch in floats.
inline constexpr int kTransposedTokens = 32, kTransposedPitch = 76;

// What the producer tells the consumers to compute: kWorkRows rows of some tokens.
struct alignas(16) WorkTile {
  int first_supertile, first_token;
  int tokens;  // If this is 0, the block has no more work.
  // The item is work tile index * splits + split. A grouped product has no splits, and has the
  // index of the expert's matrix here.
  int item;
};

// What the producer of a grouped product needs for one work tile.
template <int kTokenTiles>
struct GroupedItem {
  WorkTile work;
  alignas(16) int x_rows[4][2 * kTokenTiles + 4];  // The row of x for line i + 4j is at [i][j].
  int matrix;  // It is negative for an expert that another launch has.
};

template <int kTokenTiles>
struct WgmmaShared {
  float transposed[2][kTransposedTokens * kTransposedPitch];  // Each consumer has a buffer.
  float work_scales[2][8 * kWholeSmTokenTiles];  // Each consumer's norm scales for its work tile.
  alignas(8) float factors[8][kTileRows];        // Each consumer warp's, in the matrix's order.
  // These are the norm scales by row of x, if this block works them out.
  float launch_scales[kOwnNormTokens];
  uint64_t scales_are_ready;          // An mbarrier, for NormScales::kByProducer.
  GroupedItem<kTokenTiles> items[2];  // The producer loads one while it looks for the other.
};

inline constexpr int kStageHeaderBytes = 64;

// Returns the column tiles of a stage.
NIBBLE_HD constexpr int StageTiles(bool fp8) { return fp8 ? kFp8StepColumns / kTileColumns : 1; }

// Returns the offset of the lines within a stage, for a matrix with this TiledMatrix::format.
NIBBLE_HD constexpr int StageLinesAt(TileFormat format, bool fp8) {
  return RoundUp(StageTiles(fp8) * kWorkSupertiles * format.supertile_bytes() + kStageHeaderBytes,
                 1024);
}

// Returns the offset of the pair table within the block's dynamic shared memory. The ring follows.
NIBBLE_HD constexpr int TableAt(int most_token_tiles) {
  const int shared_bytes = most_token_tiles == kHalfSmTokenTiles
                               ? sizeof(WgmmaShared<kHalfSmTokenTiles>)
                               : sizeof(WgmmaShared<kWholeSmTokenTiles>);
  return RoundUp(shared_bytes, 1024);
}

}  // namespace nibble::cuda
