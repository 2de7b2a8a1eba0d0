#include "backend/runtime/blocks/low_ranks.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/math.h"
#include "kernels/spec/stored.h"

namespace nibble {
namespace {

// Appends a factor as bf16, padded with zeros. False if a value is not finite.
bool Append(const MatrixSource& factor, size_t rows, size_t columns, std::vector<Bf16>& values) {
  const StoredMatrix stored = StoredMatrix::Of(factor);
  const size_t start = values.size();
  values.resize(start + rows * columns);
  for (int64_t row = 0, index = 0; row < factor.shape.rows; ++row) {
    for (int column = 0; column < factor.shape.columns; ++column) {
      const float value = stored.Dense(index++);
      if (!std::isfinite(value)) return false;
      values[start + row * columns + column] = ToBf16(value);
    }
  }
  return true;
}

}  // namespace

size_t LowRanks::WorkspaceFloats(std::span<const Adapter> adapters, int max_tokens) {
  LowRankParams largest{.tokens = max_tokens};
  for (const Adapter& adapter : adapters) {
    largest.max_rank = std::max(largest.max_rank, adapter.max_rank());
    for (const auto& [name, source] : adapter.low_ranks()) {
      largest.columns = std::max(largest.columns, source.a.shape.columns);
    }
  }
  return kMaxLowRankParts * largest.workspace_floats();
}

absl::StatusOr<LowRanks> LowRanks::Load(Device& device, std::span<const Adapter> adapters,
                                        std::span<const MatrixSpec> parts, Array<float> workspace) {
  LowRanks loaded;
  std::vector<Bf16> values;
  std::vector<LowRank> factors;
  for (const Adapter& adapter : adapters) {
    for (const MatrixSpec& part : parts) {
      LowRank& factor = factors.emplace_back();
      const auto found = adapter.low_ranks().find(part.name);
      if (found == adapter.low_ranks().end()) continue;
      const LowRankSource& source = found->second;
      factor = {.rank = RoundUp(source.a.shape.rows, kRankStep), .scale = source.scale};
      loaded.max_rank_ = std::max(loaded.max_rank_, factor.rank);
      if (!Append(source.a, factor.rank, part.columns, values) ||
          !Append(source.b, part.rows, factor.rank, values)) {
        return Invalid(adapter.file(), ": the factors of ", part.name,
                       " are not finite; use an earlier checkpoint of the training");
      }
    }
  }
  if (values.empty()) return loaded;

  ASSIGN_OR_RETURN(loaded.values_, device.CopyOf<Bf16>(values));
  const Bf16* next = loaded.values_.data();
  for (size_t i = 0; i < factors.size(); ++i) {
    const MatrixSpec& part = parts[i % parts.size()];
    const size_t rank = factors[i].rank;
    factors[i].a = std::exchange(next, next + rank * part.columns);
    factors[i].b = std::exchange(next, next + rank * part.rows);
  }
  ASSIGN_OR_RETURN(loaded.factors_, device.CopyOf<LowRank>(factors));
  for (const MatrixSpec& part : parts) loaded.part_rows_.push_back(part.rows);
  loaded.columns_ = parts.front().columns;
  loaded.workspace_ = std::move(workspace);
  return loaded;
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
