// The blocks of the wgmma kernel, and their shared memory: what its planner and it must agree on.
#pragma once

#include "kernels/cuda/matmul/gemm_plan.h"

namespace nibble::cuda {

// Two warpgroups multiply 64 rows each, and a third loads.
inline constexpr int kQmmUnits = 4, kQmmRows = kQmmUnits * kUnitRows, kQmmThreads = 384;

inline constexpr int kMaxSegments = 8;

// The most octets of a block. A running total over segments takes as many registers as the sums.
inline constexpr int kNarrowOctets = 8, kSegmentedOctets = 20, kWideOctets = 32;
// A piece's tokens are padded to a multiple of this, in a kernel for up to `most_octets`.
constexpr int OctetStep(int most_octets) { return most_octets == kNarrowOctets ? 2 : 4; }

// Up to this many rows of x, each block works out the norm's scales; beyond, a kernel before it.
inline constexpr int kOwnNormTokens = 128;

// The epilogue turns this many tokens at a time from a warp's order into a token's.
inline constexpr int kTurnedTokens = 32, kTurnedPitch = 76;

// What the loaders of a grouped product need for one piece.
template <int kOctets>
struct alignas(16) GroupedItem {
  int first_unit, first_token;
  int tokens;                      // 0 says that the block's work is done.
  int matrix;                      // Negative for an expert that another launch has.
  int x_rows[4][2 * kOctets + 4];  // Line i + 4 j is at [i][j].
};

// It comes after the table, if there is one. Two GroupedItems and the ring of stages follow.
struct alignas(16) QmmShared {
  float turned[2][kTurnedTokens * kTurnedPitch];
  float piece_scales[2][8 * kWideOctets];
  float launch_scales[kOwnNormTokens];
  uint64_t scales_are_ready;
};

// A stage is 64 columns: kQmmUnits units of weights, room for its barriers and its piece, and then
// a line of activations for each token. The swizzle of those repeats every 1,024 bytes.
inline constexpr int kStageNoteBytes = 64;
NIBBLE_HD constexpr int StageLinesAt(TileFormat widest) {
  return RoundUp(kQmmUnits * widest.unit_bytes() + kStageNoteBytes, 1024);
}
// The rarer widths have one kernel for one and two scales a row.
constexpr TileFormat WidestOf(TileFormat format) {
  if (format.rule != Rule::kDense && format.bits != 4) format.groups = 2;
  return format;
}
NIBBLE_HD constexpr int QmmRingAt(TileFormat format, bool narrow) {
  const int item_bytes =
      narrow ? sizeof(GroupedItem<kNarrowOctets>) : sizeof(GroupedItem<kWideOctets>);
  return RoundUp<int>(
      (format.rule == Rule::kTable ? kTableBytes : 0) + sizeof(QmmShared) + 2 * item_bytes, 1024);
}

}  // namespace nibble::cuda
