// The geometry of a GEMV or QMM launch: host arithmetic, testable without a GPU.
#pragma once

#include <optional>
#include <vector>

#include "kernels/cuda/gpu_limits.h"
#include "kernels/cuda/tiles.h"

namespace nibble::cuda {

// A warp multiplies one unit by 8 * octets tokens at a time.
inline constexpr int kMaxWarps = 8;
inline constexpr int kTableBytes = 256 * 32 * 4;  // A byte's two values, once for each bank.

// Of the ring in shared memory. A table or wide codes leave room for fewer.
NIBBLE_HD constexpr int StagesFor(TileFormat format) {
  return format.rule == Rule::kAffine && format.bits <= 4 ? 5 : 4;
}
// How many blocks have room in a multiprocessor's registers.
NIBBLE_HD constexpr int BlocksThatFit(TileFormat format, int octets) {
  if (octets == 1 && format.bits <= 4) return 4;
  return octets < 8 || (octets == 8 && format.bits == 4 && format.groups == 1) ? 2 : 1;
}

// A block computes `row_warps` units of rows for 8 * octets tokens, over one of `splits` ranges of
// columns, whose tiles its `column_warps` take in turn.
struct GemmPlan {
  int octets, row_warps, column_warps, splits;

  int row_blocks, token_blocks;
  int token_lines;  // 128-byte lines of activations that a stage keeps for each column warp.
  int stage_bytes, shared_bytes;
  int grid;  // At least blocks(); the others only hold their multiprocessor's place.

  NIBBLE_HD int blocks() const { return row_blocks * token_blocks * splits; }
  NIBBLE_HD int threads() const { return row_warps * column_warps * 32; }
  // Floats between tokens in the epilogue's buffer; the 4 spread a warp's stores over the banks.
  NIBBLE_HD int sums_pitch() const { return row_warps * kUnitRows + 4; }
  // Of one block's fp32 sums, which wait in scratch memory if there are several splits.
  NIBBLE_HD int block_sums() const { return row_warps * kUnitRows * token_lines; }
};

// Every geometry that can run, for tests and tuning.
std::vector<GemmPlan> GemmCandidates(const TiledMatrix& matrix, int tokens,
                                     const GpuLimits& limits);

// The candidate that should be fastest.
GemmPlan PlanGemm(const TiledMatrix& matrix, int tokens, const GpuLimits& limits);

// How the blocks of a product find their tokens and their expert.
enum class Routed {
  kNo,
  kSelected,  // A block of tokens is one assignment.
  kReduced,   // It is one token, and the splits are its slots, each over all the columns.
  kGrouped,   // It is a run of sorted assignments of one expert.
};

struct ExpertWork {
  Routed routed;
  int tokens, top_k, experts;
  // All three kinds then sum in the same order, so they give the same bits.
  bool few_tokens;
};

// The same for one expert's `matrix`. There is none for kReduced if the scratch memory is too
// small.
std::vector<GemmPlan> ExpertCandidates(const TiledMatrix& matrix, const ExpertWork& work,
                                       const GpuLimits& limits);
std::optional<GemmPlan> PlanExperts(const TiledMatrix& matrix, const ExpertWork& work,
                                    const GpuLimits& limits);

}  // namespace nibble::cuda
