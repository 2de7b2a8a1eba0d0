#include "backend/runtime/blocks/model.h"

#include <utility>

#include "backend/checkpoint/quantize_rule.h"
#include "backend/runtime/blocks/plain_blocks.h"

namespace nibble {

size_t LeastBytes(const MatrixShape& shape) {
  if (shape.format.kind == WeightFormat::Kind::kDense) {
    return static_cast<size_t>(shape.rows) * shape.columns * sizeof(Bf16);
  }
  const size_t values_per_group = shape.format.kind == WeightFormat::Kind::kTable ? 1 : 2;
  return shape.data_bytes() + shape.scale_count() * values_per_group * sizeof(Bf16);
}

absl::StatusOr<Model> LoadModel(const ModelSpec& spec, const Weights& weights,
                                std::span<const Adapter> adapters, Device& device,
                                const Limits& limits, const LayerBuilder& build_layers) {
  Model model{.spec = spec};
  Loader loader(device, weights);
  RETURN_IF_ERROR(loader.SetAdapters(adapters, limits.max_batch_tokens));

  ASSIGN_OR_RETURN(std::shared_ptr<const Matrix> matrix, loader.LoadMatrix(spec.embedding));
  ASSIGN_OR_RETURN(model.blocks.emplace_back(), MakeEmbeddingBlock(spec, matrix, loader));
  ASSIGN_OR_RETURN(Blocks layers, build_layers(spec, loader, limits));
  for (std::unique_ptr<Block>& block : layers) model.blocks.push_back(std::move(block));
  if (!weights.head_is_embedding()) {
    ASSIGN_OR_RETURN(matrix, loader.LoadMatrix(spec.head));
  }
  ASSIGN_OR_RETURN(model.head, MakeHead(spec, matrix, loader, limits));
  model.experts = loader.experts();

  const LayerSpec& layer = spec.layers[0];
  const ProjectionSpec& first = layer.recurrence ? layer.recurrence->qkv : layer.attention.query;
  ASSIGN_OR_RETURN(const MatrixSource source, weights.Matrix(first.weight));
  model.projection = source.loaded_shape();
  model.info = {.architecture = spec.architecture,
                .device = device.name(),
                .weight_formats = loader.formats(),
                .vocabulary_size = spec.vocabulary_size,
                .weight_bytes = loader.weight_bytes()};
  return model;
}

absl::StatusOr<WeightSizes> MeasureWeights(const ModelSpec& spec, const Weights& weights,
                                           std::span<const Adapter> adapters,
                                           size_t (*bytes_of)(const MatrixShape&)) {
  WeightSizes sizes;
  for (const Adapter& adapter : adapters)
    sizes.quantized_bytes = sizes.bytes += adapter.device_bytes();
  const auto add = [&](MatrixSource source, MatrixSpec::Role role) {
    sizes.bytes += bytes_of(source.loaded_shape());
    sizes.formats.insert(source.format_name());
    source.quantize = MatrixSource::Quantize::kNo;
    sizes.quantized_bytes +=
        bytes_of(WithQuantize(source, role, MatrixSource::Quantize::kAffine4).loaded_shape());
  };
  for (const MatrixSpec& matrix : spec.Matrices()) {
    if (matrix.role == MatrixSpec::Role::kHead && weights.head_is_embedding()) continue;
    ASSIGN_OR_RETURN(const MatrixSource source, weights.Matrix(matrix));
    add(source, matrix.role);
  }
  for (const BankSpec& bank : spec.Banks()) {
    ASSIGN_OR_RETURN(const BankSource source, weights.Bank(bank));
    for (const MatrixSource& expert : source.experts) add(expert, MatrixSpec::Role::kProjection);
    for (const MatrixSource& expert : source.up) add(expert, MatrixSpec::Role::kProjection);
  }
  return sizes;
}

void EstimateCosts(const ModelSpec& spec, Capacity& capacity) {
  const auto weights_of = [](const MatrixSpec& matrix) {
    return static_cast<double>(matrix.rows) * matrix.columns;
  };
  double token = 0, attended = 0;
  for (const MatrixSpec& matrix : spec.Matrices()) {
    if (matrix.role == MatrixSpec::Role::kProjection || matrix.role == MatrixSpec::Role::kRouter) {
      token += weights_of(matrix);
    }
  }
  for (const LayerSpec& layer : spec.layers) {
    attended += 2.0 * layer.attention.query_heads * layer.attention.head_dim;  // A key and a value.
    // Gate, up and down, of the chosen experts alone.
    if (layer.mixture) {
      token += 3.0 * layer.mixture->top_k * layer.mixture->width * spec.hidden_size;
    }
  }
  capacity.token_operations = 2 * token;
  capacity.attended_position_cost = attended / token;
  capacity.scored_position_cost = weights_of(spec.head) / token;
}

}  // namespace nibble
