// Gemma 4, dense or with a mixture of experts beside each MLP.
#include <cmath>
#include <map>
#include <numbers>

#include "absl/strings/numbers.h"
#include "backend/model/config.h"
#include "backend/model/families.h"
#include "backend/model/mixture.h"

namespace nibble {
namespace {

// transformers lists the layers whose heads differ in per_layer_config. Before 5.15 it had two
// keys for all full layers.
absl::Status ReadLayerHeads(const JsonNode& config, bool value_from_key, DecoderOptions& options) {
  if (!config.Has("per_layer_config")) {
    const JsonNode kv_heads = value_from_key ? config["num_global_key_value_heads"] : JsonNode();
    options.layer_heads = [=](int, bool slides, Heads heads) -> absl::StatusOr<Heads> {
      if (slides) return heads;
      return ReadHeads(kv_heads, config["global_head_dim"], {heads.query, heads.kv, 512});
    };
    return absl::OkStatus();
  }
  std::map<int, JsonNode> layers;
  ASSIGN_OR_RETURN(const auto entries, config["per_layer_config"].Members());
  for (const auto& [key, entry] : entries) {
    int layer = 0;
    if (!absl::SimpleAtoi(key, &layer)) return entry.Error("must be keyed by a layer's number");
    ASSIGN_OR_RETURN(const auto changes, entry.Members());
    for (const auto& [name, value] : changes) {
      if (name != "head_dim" && name != "num_key_value_heads") {
        return value.Error("cannot differ by layer; only head_dim and num_key_value_heads can");
      }
    }
    layers[layer] = entry;
  }
  options.layer_heads = [layers](int layer, bool, Heads heads) -> absl::StatusOr<Heads> {
    const auto found = layers.find(layer);
    if (found == layers.end()) return heads;
    return ReadHeads(found->second["num_key_value_heads"], found->second["head_dim"], heads);
  };
  return absl::OkStatus();
}

// Each of the last num_kv_shared_layers layers reads the KV cache of the last earlier layer that
// has its type of attention and a cache of its own.
absl::Status ShareCaches(const JsonNode& config, ModelSpec& model) {
  const JsonNode count = config["num_kv_shared_layers"];
  ASSIGN_OR_RETURN(const int shared, count.GetOr(0));
  ASSIGN_OR_RETURN(const bool double_wide, config["use_double_wide_mlp"].GetOr(false));
  const auto layers = static_cast<int>(model.layers.size());
  if (shared < 0 || shared >= layers) {
    return count.Error("must be from 0 to ", layers - 1, ", but is ", shared);
  }
  for (int index = layers - shared; index < layers; ++index) {
    AttentionLayerSpec& attention = model.layers[index].attention();
    int source = layers - shared - 1;
    while (source >= 0 && model.layers[source].attention().window != attention.window) --source;
    if (source < 0 || model.layers[source].attention().kv_heads != attention.kv_heads ||
        model.layers[source].attention().head_dim != attention.head_dim) {
      return count.Error("(", shared, ") leaves layer ", index,
                         " no earlier layer of its type and heads to share a cache with");
    }
    ShareCache(attention, source);
    if (double_wide) {
      FeedForwardLayerSpec& mlp = *model.layers[index].feed_forward;
      mlp.width *= 2;
      mlp.gate.weight.rows = mlp.up.weight.rows = mlp.down.weight.columns = mlp.width;
    }
  }
  return absl::OkStatus();
}

absl::Status AddMixtures(const JsonNode& config, ModelSpec& model) {
  MixtureOptions options{
      .router = "router.proj", .experts = "experts", .top_k_key = "top_k_experts"};
  ASSIGN_OR_RETURN(options.width,
                   ReadCount(config["moe_intermediate_size"], std::nullopt, kMaxWidth));
  for (int index = 0; index < std::ssize(model.layers); ++index) {
    LayerSpec& layer = model.layers[index];
    ASSIGN_OR_RETURN(layer.mixture, ReadMixture(config, options, index, *layer.feed_forward));
    MixtureLayerSpec& mixture = *layer.mixture;
    mixture.norm = GemmaNorm(model, index, "pre_feedforward_layernorm_2");
    mixture.post_norm = GemmaNorm(model, index, "post_feedforward_layernorm_2");
    mixture.router_norm = {{.name = LayerModule(index, "router.scale"),
                            .size = model.hidden_size,
                            .factor = 1 / std::sqrt(static_cast<float>(model.hidden_size))},
                           mixture.norm.eps};
    mixture.expert_scales = {LayerModule(index, "router.per_expert_scale"), mixture.experts,
                             VectorSpec::Role::kScale};
    layer.joint_norm = layer.feed_forward->post_norm;
    layer.feed_forward->post_norm = GemmaNorm(model, index, "post_feedforward_layernorm_1");
  }
  return absl::OkStatus();
}

absl::Status AddPerLayerInputs(const JsonNode& config, int default_size, ModelSpec& model) {
  const JsonNode size_node = config["hidden_size_per_layer_input"];
  // A null means no per-layer inputs.
  const bool stated = config.Has("hidden_size_per_layer_input");
  ASSIGN_OR_RETURN(const int size, size_node.GetOr(stated ? 0 : default_size));
  if (size == 0) return absl::OkStatus();
  RETURN_IF_ERROR(ReadCount(size_node, size, kMaxWidth).status());
  const JsonNode rows_node = config["vocab_size_per_layer_input"];
  ASSIGN_OR_RETURN(const int rows, ReadCount(rows_node, 262144, kMaxVocabulary));
  if (rows < model.vocabulary_size) {
    return rows_node.Error("(", rows, ") must not be below vocab_size (", model.vocabulary_size,
                           ")");
  }

  // transformers computes (norm(projection(x) / sqrt(hidden)) + sqrt(size) * embedding) / sqrt(2).
  // A divisor before a norm is the same as a larger eps.
  const int hidden = model.hidden_size, layers = static_cast<int>(model.layers.size());
  model.per_layer_inputs = {
      .size = size,
      .embedding = {"model.embed_tokens_per_layer.weight", rows, layers * size,
                    MatrixSpec::Role::kLayerEmbedding},
      .embedding_scale = std::sqrt(static_cast<float>(size) / 2),
      .projection = MakeProjection("model.per_layer_model_projection", layers * size, hidden),
      .norm = MakeNorm("model.per_layer_projection_norm", size,
                       model.final_norm.eps * static_cast<float>(hidden)),
  };
  model.per_layer_inputs->norm.weight.factor = 1 / std::numbers::sqrt2_v<float>;
  for (int index = 0; index < layers; ++index) {
    model.layers[index].input = {
        .activation = model.layers[index].feed_forward->activation,
        .gate = MakeProjection(LayerModule(index, "per_layer_input_gate"), size, hidden),
        .output = MakeProjection(LayerModule(index, "per_layer_projection"), hidden, size),
        .post_norm = GemmaNorm(model, index, "post_per_layer_input_norm"),
    };
  }
  return absl::OkStatus();
}

absl::StatusOr<ModelSpec> Read(const JsonNode& config, bool unified) {
  ASSIGN_OR_RETURN(ModelSpec model, ReadGemma4Layers(config, unified));
  RETURN_IF_ERROR(ShareCaches(config, model));
  ASSIGN_OR_RETURN(const bool mixtures, config["enable_moe_block"].GetOr(false));
  if (mixtures) RETURN_IF_ERROR(AddMixtures(config, model));
  RETURN_IF_ERROR(AddPerLayerInputs(config, /*default_size=*/unified ? 0 : 256, model));
  return model;
}

}  // namespace

void ShareCache(AttentionLayerSpec& attention, int source) {
  attention.cache_layer = source;
  attention.key = attention.value = {};
  attention.key_norm.reset();
  attention.value_norm_eps.reset();
  attention.value_from_key = false;
}

absl::StatusOr<ModelSpec> ReadGemma4Layers(const JsonNode& config, bool unified) {
  DecoderOptions options = GemmaOptions();
  options.default_window = unified ? 1024 : 512;
  if (unified) options.default_max_positions = 262144;
  options.default_vocabulary_size = 262144;
  options.default_layers = 30;
  options.default_rope.full_fraction = 0.25;
  options.last_layer_is_full = true;
  // ShareCaches tells layer types by their windows, so null is refused.
  if (config.Has("sliding_window")) {
    RETURN_IF_ERROR(config["sliding_window"].Get<int>().status());
  }
  ASSIGN_OR_RETURN(const bool value_from_key, config["attention_k_eq_v"].GetOr(false));
  RETURN_IF_ERROR(ReadLayerHeads(config, value_from_key, options));
  ASSIGN_OR_RETURN(ModelSpec model, ReadGemmaDecoder(config, options));

  for (int index = 0; index < std::ssize(model.layers); ++index) {
    LayerSpec& layer = model.layers[index];
    layer.attention().scale = 1;
    layer.attention().value_norm_eps = model.final_norm.eps;
    if (value_from_key && layer.attention().window == 0) {
      layer.attention().value_from_key = true;
      layer.attention().value = {};
    }
    layer.output_scale = {LayerModule(index, "layer_scalar"), 1, VectorSpec::Role::kScale};
  }
  return model;
}

absl::StatusOr<ModelSpec> ReadGemma4(const JsonNode& config) {
  return Read(config, /*unified=*/false);
}

absl::StatusOr<ModelSpec> ReadGemma4Unified(const JsonNode& config) {
  return Read(config, /*unified=*/true);
}

}  // namespace nibble
