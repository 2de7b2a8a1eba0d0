// Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's mixture, with joined projections in the recurrent
// layers, and with the keys of Qwen3's mixtures.
#include <vector>

#include "backend/model/config.h"
#include "backend/model/families.h"
#include "backend/model/joined_matrices.h"

namespace nibble {
namespace {

// Puts a plain MLP in the place of the layer's experts, the shared one included.
void MakeDense(int index, int width, LayerSpec& layer) {
  FeedForwardLayerSpec& mlp = *layer.feed_forward;
  const int hidden = mlp.norm.weight.size;
  mlp.width = width;
  mlp.gate = MakeProjection(LayerModule(index, "mlp.gate_proj"), width, hidden);
  mlp.up = MakeProjection(LayerModule(index, "mlp.up_proj"), width, hidden);
  mlp.down = MakeProjection(LayerModule(index, "mlp.down_proj"), hidden, width);
  mlp.output_gate.reset();
  layer.mixture.reset();
}

}  // namespace

absl::StatusOr<ModelSpec> ReadQwen3Next(const JsonNode& config) {
  DecoderOptions options = Qwen35MoeOptions();
  options.default_vocabulary_size = 151936;
  options.default_layers = 48;
  ASSIGN_OR_RETURN(ModelSpec model, ReadQwen35MoeDecoder(config, options, /*default_experts=*/512,
                                                         /*default_top_k=*/10));
  const auto layers = static_cast<int>(model.layers.size());
  ASSIGN_OR_RETURN(const std::vector<bool> sparse, ReadQwenSparseLayers(config, layers));
  ASSIGN_OR_RETURN(const bool renormalize, config["norm_topk_prob"].GetOr(true));
  for (int index = 0; index < layers; ++index) {
    LayerSpec& layer = model.layers[index];
    if (auto* recurrence = std::get_if<RecurrenceLayerSpec>(&layer.mixer)) {
      JoinProjections(index, *recurrence);
    }
    layer.mixture->renormalize = renormalize;
    if (sparse[index]) continue;
    ASSIGN_OR_RETURN(const int width, ReadCount(config["intermediate_size"], 5632, kMaxWidth));
    MakeDense(index, width, layer);
  }
  return model;
}

}  // namespace nibble
