#include <optional>
#include <utility>

#include "backend/runtime/blocks/block_parts.h"
#include "backend/runtime/blocks/plain_blocks.h"

namespace nibble {
namespace {

struct Table {
  absl::Status Look(const Pass& pass, std::span<Bf16> y) const {
    const auto recent_count = static_cast<int>(pass.recent.size());
    return Execute(pass.device, EmbeddingParams{pass.tokens, matrix->shape(), recent_count, scale},
                   EmbeddingBuffers{pass.ids, pass.recent, matrix.get(), y});
  }

  std::shared_ptr<const Matrix> matrix;
  float scale = 1;
};

struct LayerInputs {
  absl::Status Load(const PerLayerInputsSpec& spec, Loader& loader) {
    table.scale = spec.embedding_scale;
    ASSIGN_OR_RETURN(table.matrix, loader.LoadMatrix(spec.embedding));
    ASSIGN_OR_RETURN(projection, Projection::Load(spec.projection, loader));
    ASSIGN_OR_RETURN(norm, Norm::Load(spec.norm, loader));
    return absl::OkStatus();
  }

  absl::Status Run(const Pass& pass) const {
    const std::span<Bf16> inputs = Take(pass.scratch.layer_inputs, pass.tokens, projection.rows());
    const std::span<Bf16> projected = pass.scratch.gate.first(inputs.size());
    RETURN_IF_ERROR(table.Look(pass, inputs));
    RETURN_IF_ERROR(projection.Run(pass, pass.residual, projected));
    RETURN_IF_ERROR(norm.Run(pass.device, projected, projected));
    return Add(pass, projected, inputs);
  }

  Table table;
  Projection projection;
  Norm norm;
};

struct EmbeddingBlock final : Block {
  absl::Status Run(const Pass& pass) override {
    RETURN_IF_ERROR(table.Look(pass, pass.residual));
    if (!pass.adapters.empty()) RETURN_IF_ERROR(LookInSaved(pass));
    RETURN_IF_ERROR(Normalize(pass.device, norm, pass.residual));
    if (!pass.images.sources.empty()) RETURN_IF_ERROR(PlaceImages(pass));
    return layer_inputs ? layer_inputs->Run(pass) : absl::OkStatus();
  }

  static absl::Status PlaceImages(const Pass& pass) {
    const auto width = static_cast<int>(pass.residual.size() / pass.tokens);
    return Execute(pass.device, CopyRowsParams{pass.tokens, width, width, width},
                   CopyRowsBuffers{pass.images.embeddings, pass.residual, pass.images.sources});
  }

  absl::Status LookInSaved(const Pass& pass) const {
    const std::span<Bf16> rows = pass.scratch.hidden.first(pass.residual.size());
    for (const auto& [adapter, matrix] : saved) {
      RETURN_IF_ERROR(Table{matrix, table.scale}.Look(pass, rows));
      RETURN_IF_ERROR(
          TakeRows(pass, adapter, {}, std::as_bytes(rows), std::as_writable_bytes(pass.residual)));
    }
    return absl::OkStatus();
  }

  Table table;
  std::vector<SavedMatrix> saved;
  std::optional<Norm> norm;
  std::optional<LayerInputs> layer_inputs;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Block>> MakeEmbeddingBlock(const ModelSpec& spec,
                                                          std::shared_ptr<const Matrix> matrix,
                                                          Loader& loader) {
  auto block = std::make_unique<EmbeddingBlock>();
  block->table = {std::move(matrix), spec.embedding_scale};
  ASSIGN_OR_RETURN(block->saved, loader.LoadSaved(MatrixSpec::Role::kEmbedding));
  if (spec.embedding_norm_eps) block->norm = Norm::Unit(spec.hidden_size, *spec.embedding_norm_eps);
  if (spec.per_layer_inputs) {
    RETURN_IF_ERROR(block->layer_inputs.emplace().Load(*spec.per_layer_inputs, loader));
  }
  return block;
}

}  // namespace nibble
