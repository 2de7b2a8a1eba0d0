#include "backend/runtime/blocks/low_ranks.h"

#include <numeric>
#include <utility>

namespace nibble {

LowRanks::LowRanks(std::span<const MatrixSpec> parts, int max_rank, Array<LowRank> factors,
                   Array<float> workspace)
    : columns_(parts.front().columns),
      max_rank_(max_rank),
      factors_(std::move(factors)),
      workspace_(std::move(workspace)) {
  for (const MatrixSpec& part : parts) part_rows_.push_back(part.rows);
}

size_t LowRanks::WorkspaceFloats(const AdapterSet& adapters, int max_tokens) {
  const LowRankParams largest{
      .tokens = max_tokens, .columns = adapters.max_columns, .max_rank = adapters.max_rank};
  return kMaxLowRankParts * largest.workspace_floats();
}

LowRankParams LowRanks::Params(int tokens, std::span<const AdapterGroup> groups) const {
  return {.tokens = tokens,
          .groups = static_cast<int>(groups.size()),
          .adapters = static_cast<int>(factors_.size() / part_rows_.size()),
          .rows = std::reduce(part_rows_.begin(), part_rows_.end()),
          .columns = columns_,
          .max_rank = max_rank_};
}

LowRankBuffers LowRanks::Buffers(const LowRankParams& params, std::span<const Bf16> x,
                                 std::span<const AdapterGroup> groups, std::span<Bf16> y) const {
  return {x, groups, factors_.span(),
          workspace_.first(part_rows_.size() * params.workspace_floats()), y};
}

}  // namespace nibble
