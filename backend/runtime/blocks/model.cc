#include "backend/runtime/blocks/model.h"

#include <utility>

#include "backend/runtime/blocks/plain_blocks.h"
#include "base/overloaded.h"

namespace nibble {

absl::StatusOr<std::vector<std::vector<float>>> CacheScalesOf(const ModelSpec& spec,
                                                              const Weights& weights,
                                                              KvFormat format) {
  std::vector<std::vector<float>> scales(spec.layers.size());
  if (format != KvFormat::kFp8) return scales;
  for (size_t layer = 0; layer < scales.size(); ++layer) {
    if (!spec.layers[layer].has_attention()) continue;
    const AttentionLayerSpec& attention = spec.layers[layer].attention();
    if (attention.cache_layer) {
      scales[layer] = scales[*attention.cache_layer];
    } else {
      ASSIGN_OR_RETURN(scales[layer], weights.CacheScales(attention));
    }
  }
  return scales;
}

absl::StatusOr<Model> LoadModel(const ModelSpec& spec, const Weights& weights,
                                const AdapterSet& adapters, Device& device, const Limits& limits,
                                const LayerBuilder& build_layers) {
  Model model{.spec = spec};
  ASSIGN_OR_RETURN(const auto cache_scales, CacheScalesOf(spec, weights, limits.kv_format));
  for (const std::vector<float>& scales : cache_scales) {
    Array<float>& copy = model.cache_scales.emplace_back();
    if (scales.empty()) continue;
    ASSIGN_OR_RETURN(copy, device.CopyOf<float>(scales));
  }
  Loader loader(device, weights, limits.max_batch_tokens);
  RETURN_IF_ERROR(loader.SetAdapters(adapters));

  ASSIGN_OR_RETURN(std::shared_ptr<const Matrix> matrix, loader.LoadMatrix(spec.embedding));
  model.embedding_matrix = matrix;
  ASSIGN_OR_RETURN(model.blocks.emplace_back(), MakeEmbeddingBlock(spec, matrix, loader));
  ASSIGN_OR_RETURN(Blocks layers, build_layers(spec, loader, limits));
  for (std::unique_ptr<Block>& block : layers) model.blocks.push_back(std::move(block));
  if (!weights.head_is_embedding()) {
    ASSIGN_OR_RETURN(matrix, loader.LoadMatrix(spec.head));
  }
  model.head_matrix = matrix;
  ASSIGN_OR_RETURN(model.head, MakeHead(spec, matrix, loader, limits));
  model.experts = loader.experts();
  model.adapters = loader.TakeAdapterMemory();

  const MatrixSpec first =
      std::visit(Overloaded{[](const AttentionLayerSpec& mixer) { return mixer.query.weight; },
                            [](const RecurrenceLayerSpec& mixer) { return mixer.qkv.weight; }},
                 spec.layers[0].mixer);
  ASSIGN_OR_RETURN(const MatrixSource source, weights.Matrix(first));
  model.projection = source.loaded_shape();
  model.info = {.architecture = spec.architecture,
                .device = device.name(),
                .weight_formats = loader.formats(),
                .vocabulary_size = spec.vocabulary_size,
                .weight_bytes = loader.weight_bytes()};
  return model;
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
    // Attention multiplies by a key and by a value.
    if (layer.has_attention())
      attended += 2.0 * layer.attention().query_heads * layer.attention().head_dim;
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
