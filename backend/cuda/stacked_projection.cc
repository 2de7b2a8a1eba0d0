#include "backend/cuda/stacked_projection.h"

#include <algorithm>

namespace nibble {
namespace {

absl::StatusOr<std::vector<MatrixSource>> SourcesOf(const ProjectionStack& parts,
                                                    const Weights& weights) {
  std::vector<MatrixSource> sources;
  for (const ProjectionSpec* part : parts) {
    ASSIGN_OR_RETURN(sources.emplace_back(), weights.Matrix(part->weight));
  }
  return sources;
}

// Returns the parts' biases in the stacked matrix's row order, or nothing if no part has one.
absl::StatusOr<std::vector<float>> BiasOf(const ProjectionStack& parts, cuda::RowOrder order,
                                          const Weights& weights) {
  if (std::ranges::none_of(parts,
                           [](const ProjectionSpec* part) { return part->bias.has_value(); })) {
    return std::vector<float>();
  }
  std::vector<float> joined;
  for (const ProjectionSpec* part : parts) {
    std::vector<float> bias(part->weight.rows);
    if (part->bias) {
      ASSIGN_OR_RETURN(bias, weights.Vector(*part->bias));
    }
    joined.insert(joined.end(), bias.begin(), bias.end());
  }
  const int rows = static_cast<int>(joined.size());
  std::vector<float> ordered(rows);
  for (int row = 0; row < rows; ++row) ordered[row] = joined[order.Source(row, rows)];
  return ordered;
}

}  // namespace

absl::StatusOr<bool> StackedProjection::CanLoad(const ProjectionStack& parts, cuda::RowOrder order,
                                                const Loader& loader) {
  ASSIGN_OR_RETURN(const auto sources, SourcesOf(parts, loader.weights()));
  bool adapted = false, ragged = false;
  int rows = 0;
  for (const ProjectionSpec* part : parts) {
    adapted |= loader.IsAdapted(part->weight);
    ragged |= part->weight.rows % 8 != 0;
    rows += part->weight.rows;
  }
  return cuda::CanStack(sources, order) && !(adapted && (ragged || rows % cuda::kTileRows != 0));
}

absl::StatusOr<StackedProjection> StackedProjection::Load(const ProjectionStack& parts,
                                                          cuda::RowOrder order, Loader& loader,
                                                          const cuda::Handover& handover) {
  auto& device = static_cast<cuda::CudaDevice&>(loader.device());
  ASSIGN_OR_RETURN(const auto sources, SourcesOf(parts, loader.weights()));
  ASSIGN_OR_RETURN(const std::vector<float> bias, BiasOf(parts, order, loader.weights()));
  auto matrix = device.LoadStacked(sources, order, handover);
  if (!matrix.ok()) return InContext(parts.front()->weight.name, matrix.status());

  StackedProjection projection;
  projection.matrix_ = *std::move(matrix);
  ASSIGN_OR_RETURN(projection.bias_, device.CopyOf<float>(bias));
  loader.Account(sources, projection.matrix_->bytes() + bias.size() * sizeof(float));
  std::vector<MatrixSpec> matrices;
  for (const ProjectionSpec* part : parts) matrices.push_back(part->weight);
  ASSIGN_OR_RETURN(projection.low_ranks_, loader.LoadLowRanks(matrices));
  projection.order_ = order;
  return projection;
}

cuda::ProjectionOperands StackedProjection::buffers(const Pass& pass,
                                                    const Array<Bf16>& terms) const {
  static_assert(cuda::kMaxParts <= kMaxLowRankParts);
  cuda::ProjectionOperands buffers{matrix_.get(), bias_.span()};
  if (low_ranks_.empty() || pass.adapter_groups.empty()) return buffers;
  const LowRankParams params = low_ranks_.Params(pass.tokens, pass.adapter_groups);
  buffers.low_rank = {.params = params,
                      .buffers = low_ranks_.Buffers(params, {}, pass.adapter_groups,
                                                    terms.first(params.output_elements())),
                      .parts = static_cast<int>(low_ranks_.part_rows().size()),
                      .order = order_};
  std::ranges::copy(low_ranks_.part_rows(), buffers.low_rank->part_rows);
  return buffers;
}

}  // namespace nibble
