#include "kernels/cuda/matmul/sm90/plan.h"

#include <algorithm>
#include <optional>

#include "base/check.h"
#include "kernels/cuda/matmul/sm90/layout.h"

namespace nibble::cuda {
namespace {

constexpr int kMinStages = 3, kMaxStages = 16;
constexpr int kBandTokens = 2048;
constexpr int kMaxHalfSmLoad = 40;  // This counts the tokens of the average expert.

int MostTokenTiles(BlockSize size, int segments = 1) {
  return size == BlockSize::kHalfSm ? kHalfSmTokenTiles
         : segments > 1             ? kSegmentedTokenTiles
                                    : kWholeSmTokenTiles;
}

int TokenTilesFor(BlockSize size, int tokens) {
  return RoundUp(CeilDiv(tokens, 8), TokenTileStep(MostTokenTiles(size)));
}

// Such a matrix is not worth dequantizing once more for each narrow block of tokens.
bool IsSlowToDequantize(const TiledMatrix& matrix) {
  return matrix.is_mixed() || matrix.format.high_bits() > 0;
}

// Nor is a head in 16 bits worth reading twice, even from L2.
bool IsDenseHead(const TiledMatrix& matrix) {
  constexpr int kHeadRows = 1 << 16;
  return matrix.format.scheme == Scheme::kDense && matrix.rows >= kHeadRows;
}

// Fills in the ring and the grid. There is no plan if the GPU cannot hold it.
std::optional<WgmmaPlan> Complete(BlockSize size, int token_tiles, int splits, int segments,
                                  int token_blocks, const TiledMatrix& matrix,
                                  const GpuLimits& limits, bool fp8) {
  const bool half_sm = size == BlockSize::kHalfSm;
  if (half_sm && matrix.is_mixed() && segments > splits && token_tiles > kMixedTotalTokenTiles) {
    return std::nullopt;
  }
  WgmmaPlan plan{
      .token_tiles = token_tiles, .splits = splits, .segments = segments, .size = size, .fp8 = fp8};
  plan.row_blocks = CeilDiv(matrix.row_supertiles(), kWorkSupertiles);
  plan.token_blocks = token_blocks;
  plan.token_lines = 8 * token_tiles;
  plan.band = CeilDiv(token_blocks, CeilDiv(token_blocks * plan.token_lines, kBandTokens));
  plan.shared_bytes = half_sm ? limits.half_shared_bytes() : limits.block_shared_bytes;
  plan.lines_at = StageLinesAt(matrix.format, fp8);
  plan.stage_bytes = plan.lines_at + plan.token_lines * 128;
  const int ring_bytes = plan.shared_bytes - TableAt(MostTokenTiles(size)) - matrix.table_bytes();
  plan.stages = std::min(kMaxStages, ring_bytes / plan.stage_bytes);
  // What the ring leaves is then free for the kernel that rounds the inputs.
  if (fp8) plan.shared_bytes -= ring_bytes - plan.stages * plan.stage_bytes;
  // Splits wait for each other, so they must all be running.
  const int room = (half_sm ? 2 : 1) * limits.sm_count;
  const int64_t scratch =
      int64_t{plan.items()} / splits * segments * kWorkRows * plan.token_lines * 4;
  if (plan.stages < kMinStages ||
      (splits > 1 && (plan.items() > room || scratch > kScratchBytes))) {
    return std::nullopt;
  }
  plan.grid = std::clamp(plan.items(), limits.sm_count, room);
  return plan;
}

// A block's items then cost about the same, so the SMs end together.
void EvenOutTokenBlocks(int tokens, WgmmaPlan& plan) {
  plan.narrowing = 8 * TokenTileStep(MostTokenTiles(plan.size));
  const int spare = plan.token_blocks * plan.token_lines - tokens;
  plan.wide_blocks = plan.token_blocks - spare / plan.narrowing;
}

// Wide work tiles read L2 at close to its limit, and most of that is x.
bool SuitsClusters(const WgmmaPlan& plan) {
  return plan.size == BlockSize::kWholeSm && plan.splits == 1 && plan.token_blocks > 1 &&
         plan.row_blocks % 2 == 0 && plan.grid % 2 == 0;
}

std::optional<WgmmaPlan> Grouped(BlockSize size, int token_tiles, int segments,
                                 const TiledMatrix& matrix, const ExpertWork& work,
                                 const GpuLimits& limits, bool fp8 = false) {
  // Only the device knows the offsets, so this is a bound: each expert leaves at most one work tile
  // partly empty.
  const int assignments = work.tokens * work.top_k;
  const int token_blocks = std::min(assignments, assignments / (8 * token_tiles) + work.experts);
  const std::optional<WgmmaPlan> plan =
      Complete(size, token_tiles, 1, segments, token_blocks, matrix, limits, fp8);
  // The producer's four warps fill the stages in turn. With fewer stages than that, a warp could
  // mistake an mbarrier's phase for a later one.
  return plan && plan->stages >= 4 ? plan : std::nullopt;
}

}  // namespace

std::vector<WgmmaPlan> WgmmaCandidates(const TiledMatrix& matrix, int tokens, int segments,
                                       const GpuLimits& limits, bool fp8) {
  std::vector<WgmmaPlan> plans;
  if (!limits.wgmma) return plans;
  const int most_splits = std::min(segments > 0 ? segments : kMaxSegments,
                                   CeilDiv(matrix.column_tiles(), StageTiles(fp8)));
  for (const BlockSize size : {BlockSize::kHalfSm, BlockSize::kWholeSm}) {
    if (fp8 && size == BlockSize::kHalfSm) continue;
    for (int splits = 1; splits <= most_splits; ++splits) {
      if (segments % splits != 0) continue;
      const int parts = std::max(segments, splits);
      const int most = std::min(MostTokenTiles(size, fp8 ? 1 : parts), TokenTilesFor(size, tokens));
      for (int token_tiles = most; token_tiles >= std::min(most, 4); --token_tiles) {
        const int token_blocks = CeilDiv(tokens, 8 * token_tiles);
        if (TokenTilesFor(size, CeilDiv(tokens, token_blocks)) != token_tiles) continue;
        if (size == BlockSize::kHalfSm && token_blocks > 1 && IsSlowToDequantize(matrix)) continue;
        if (IsDenseHead(matrix) && token_blocks > 1 &&
            (size == BlockSize::kHalfSm || token_tiles <= most / 2))
          continue;
        auto plan = Complete(size, token_tiles, splits, parts, token_blocks, matrix, limits, fp8);
        if (!plan) continue;
        EvenOutTokenBlocks(tokens, *plan);
        if (SuitsClusters(*plan)) plan->cluster = 2;
        plans.push_back(*plan);
      }
    }
  }
  return plans;
}

double EstimatedClocks(const WgmmaPlan& plan, const TiledMatrix& matrix, const GpuLimits& limits) {
  const bool half_sm = plan.size == BlockSize::kHalfSm;
  const int rounds = CeilDiv(plan.items(), limits.sm_count);
  const double lines = plan.token_lines;
  // A step is one stage, and takes the longer of its multiplication and the read of its weights,
  // which the token blocks share. `finish` is the epilogue, with the merge under split-K.
  const int tiles = StageTiles(plan.fp8);
  const double step = std::max(plan.fp8 ? 3.8 * lines + 380 : 3.5 * lines + 190,
                               4.0 * tiles * kWorkSupertiles * matrix.format.supertile_bytes() /
                                   (half_sm && rounds > 1 ? 60 : 56) / plan.token_blocks);
  const double merge =
      plan.fp8 ? 6000 + 25 * lines : 3000 + 10 * lines * plan.segments / plan.splits;
  const double finish = plan.splits > 1 ? merge : 12 * lines;
  const double steps = CeilDiv(matrix.column_tiles(), tiles * plan.splits);
  // The busiest SM has a widest work tile, and otherwise its share of the narrower ones.
  const double mean_width = plan.FirstToken(plan.token_blocks) / lines / plan.token_blocks;
  return (1 + (rounds - 1) * (half_sm ? 1 : 0.15 + 0.85 * mean_width)) * (steps * step + finish) +
         (half_sm ? 0 : 3000);
}

std::vector<WgmmaPlan> GroupedWgmmaCandidates(const TiledMatrix& matrix, const ExpertWork& work,
                                              const GpuLimits& limits) {
  std::vector<WgmmaPlan> plans;
  if (!limits.wgmma) return plans;
  for (const int token_tiles : {2, 4, 8, 12, 20, 32}) {
    const BlockSize size =
        token_tiles <= kHalfSmTokenTiles ? BlockSize::kHalfSm : BlockSize::kWholeSm;
    if (const auto plan = Grouped(size, token_tiles, 1, matrix, work, limits))
      plans.push_back(*plan);
  }
  return plans;
}

WgmmaPlan PlanGroupedWgmma(const TiledMatrix& matrix, const ExpertWork& work, int segments,
                           const GpuLimits& limits, bool fp8) {
  // Real routes are uneven, so a work tile has room for four times the mean. A shorter run costs
  // only what it needs.
  const int mean_load = CeilDiv(work.tokens * work.top_k, work.experts);
  const auto token_tiles = [&](BlockSize size) {
    return std::min(TokenTilesFor(size, std::min(work.tokens, 4 * mean_load)),
                    MostTokenTiles(size, segments));
  };
  if (mean_load <= kMaxHalfSmLoad && !fp8) {
    const auto plan = Grouped(BlockSize::kHalfSm, token_tiles(BlockSize::kHalfSm), segments, matrix,
                              work, limits);
    if (plan) return *plan;
  }
  // A table beside large tiles leaves no room for the widest work tiles.
  for (int most = token_tiles(BlockSize::kWholeSm);; most -= TokenTileStep(kWholeSmTokenTiles)) {
    NIBBLE_CHECK(most > 0);
    const auto plan = Grouped(BlockSize::kWholeSm, most, segments, matrix, work, limits, fp8);
    if (plan) return *plan;
  }
}

bool CanStoreLines(const Epilogue& epilogue, int rows, BlockSize size) {
  // Every field is named here, so that a new one does not compile until it has been considered.
  // next_norm belongs to kResidual, and the six from query_heads on belong to kQkv.
  const auto& [kind, y, bias, next_norm, gate, query_heads, cache, positions, places, turns,
               rope_magnitude, addend] = epilogue;
  if (addend != nullptr) return false;
  if (rows % kTileRows != 0 || reinterpret_cast<uintptr_t>(y) % 16 != 0) return false;
  switch (kind) {
    case Epilogue::Kind::kBf16:
    case Epilogue::Kind::kGated:
      return true;
    case Epilogue::Kind::kResidual:
      return size == BlockSize::kWholeSm;
    case Epilogue::Kind::kF32:
    case Epilogue::Kind::kQkv:
      break;
  }
  return false;
}

}  // namespace nibble::cuda
