// The geometry of a GEMV or QMM launch: host arithmetic, testable without a GPU.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/cuda/launch/gpu_limits.h"
#include "kernels/cuda/weights/tiles.h"

namespace nibble::cuda {

// A warp multiplies one unit by 8 * octets tokens at a time.
inline constexpr int kMaxWarps = 8;
inline constexpr int kTableBytes = 256 * 32 * 4;  // A byte's two values, once for each bank.

inline constexpr size_t kSmallMatrixBytes =
    8 << 20;  // With a few tokens, its product is mostly latency.

// Of the ring in shared memory. A table or wide codes leave room for fewer.
NIBBLE_HD constexpr int StagesFor(TileFormat format) {
  return format.rule != Rule::kTable && format.bits <= 4 ? 5 : 4;
}
// How many blocks have room in a multiprocessor's registers.
NIBBLE_HD constexpr int BlocksThatFit(TileFormat format, int octets) {
  if (octets == 1 && format.bits <= 4) return 3;
  return octets < 8 || (octets == 8 && format.bits == 4 && format.groups == 1) ? 2 : 1;
}

// The formats that most checkpoints have. Only they have the kernels kVector and kNarrow.
NIBBLE_HD constexpr bool IsCommon(TileFormat format) {
  return format.rule == Rule::kDense ||
         (format.bits == 4 && format.groups <= (format.rule == Rule::kTable ? 2 : 1));
}

enum class GemmKind {
  kMma,     // mma.sync, on any GPU.
  kNarrow,  // wgmma, in half a multiprocessor, so that it overlaps with the kernels around it.
  kWide,    // wgmma, in a whole one.
  kVector,  // mma.sync, for one token.
};

// A block computes `row_warps` units of rows for 8 * octets tokens. Tile t of a row belongs to
// segment t mod `segments`; each segment is summed from zero, and then they are added up. `splits`
// blocks share the segments. On mma.sync, each of a block's `column_warps` takes one.
//
// The segments are added from left to right, and so alone decide the bits, unless there are several
// column warps and several splits.
struct GemmPlan {
  int octets, row_warps, column_warps, splits, segments;
  GemmKind kind = GemmKind::kMma;

  int row_blocks, token_blocks;
  int token_lines;  // 128-byte lines of activations that a stage keeps for each column warp.
  int stage_bytes, shared_bytes;
  // On mma.sync, at least blocks(): the others only hold their multiprocessor's place. On wgmma,
  // each goes through as many as it takes.
  int grid;
  int stages, band;  // Not for kMma. A band is the blocks of tokens that L2 holds together.

  int row_tiles;  // Only for kVector, whose row warps take a block's tiles of rows in turn.

  NIBBLE_HD int blocks() const { return row_blocks * token_blocks * splits; }
  NIBBLE_HD int threads() const { return row_warps * column_warps * 32; }
  // Floats between tokens in the epilogue's buffer; the 4 spread a warp's stores over the banks.
  NIBBLE_HD int sums_pitch() const { return row_warps * kUnitRows + 4; }
  // Of one block's fp32 sums, which go through global memory if there are several splits.
  NIBBLE_HD int block_sums() const { return row_warps * kUnitRows * token_lines; }
};

std::string Describe(const GemmPlan& plan);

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

// In deterministic mode, those of every product with an expert's `matrix`; else 0.
int FixedExpertSegments(const TiledMatrix& matrix, const GpuLimits& limits);

// The same for one expert's `matrix`. There is none for kReduced if the scratch memory is too
// small.
std::vector<GemmPlan> ExpertCandidates(const TiledMatrix& matrix, const ExpertWork& work,
                                       const GpuLimits& limits);
std::optional<GemmPlan> PlanExperts(const TiledMatrix& matrix, const ExpertWork& work,
                                    const GpuLimits& limits);

}  // namespace nibble::cuda
