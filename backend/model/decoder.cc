#include "backend/model/decoder.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <vector>

#include "backend/model/config.h"

namespace nibble {
namespace {

constexpr int kMaxHeadDim = 512;

// What all layers have in common.
struct Geometry {
  int layers = 0, hidden = 0, width = 0, max_positions = 0;
  int window = 0;  // The size of the sliding window, in the layers that have one.
  Heads heads;
  float eps = 0;
  Activation activation = Activation::kSilu;
};

absl::StatusOr<Activation> ReadActivation(const JsonNode& config, const DecoderOptions& options) {
  const JsonNode node =
      options.activation_key != nullptr ? config[options.activation_key] : JsonNode();
  ASSIGN_OR_RETURN(const std::string name, node.GetOr<std::string>(options.default_activation));
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::kGeluTanh;
  return node.Error("is \"", name,
                    "\", which is not supported; use a model with silu or gelu_pytorch_tanh");
}

absl::StatusOr<Heads> ReadCommonHeads(const JsonNode& config, const DecoderOptions& options,
                                      int hidden) {
  ASSIGN_OR_RETURN(const int query,
                   ReadCount(config["num_attention_heads"], options.default_heads, kMaxHeads));
  // transformers reads a null num_key_value_heads as no GQA, whatever the family's default.
  const int kv =
      config.Has("num_key_value_heads") ? query : options.default_kv_heads.value_or(query);
  return ReadHeads(config["num_key_value_heads"], config["head_dim"],
                   {query, kv, options.default_head_dim.value_or(hidden / query)});
}

absl::StatusOr<int> ReadWindow(const JsonNode& config, const DecoderOptions& options) {
  // Here null and absent differ: null is no window, and absent is the default one.
  const JsonNode size = config["sliding_window"];
  const bool none = config.Has("sliding_window") ? !size.present() : !options.default_window;
  if (!options.windows || none) return 0;
  return ReadCount(size, options.default_window, INT_MAX);
}

absl::StatusOr<Geometry> ReadGeometry(const JsonNode& config, const DecoderOptions& options) {
  Geometry geometry;
  ASSIGN_OR_RETURN(geometry.layers,
                   ReadCount(config["num_hidden_layers"], options.default_layers, kMaxLayers));
  ASSIGN_OR_RETURN(geometry.hidden,
                   ReadCount(config["hidden_size"], options.default_hidden, kMaxWidth));
  ASSIGN_OR_RETURN(geometry.width,
                   ReadCount(config[options.width_key], options.default_width, kMaxWidth));
  ASSIGN_OR_RETURN(geometry.max_positions, ReadCount(config["max_position_embeddings"],
                                                     options.default_max_positions, INT_MAX));
  ASSIGN_OR_RETURN(geometry.window, ReadWindow(config, options));
  ASSIGN_OR_RETURN(geometry.heads, ReadCommonHeads(config, options, geometry.hidden));
  ASSIGN_OR_RETURN(geometry.activation, ReadActivation(config, options));
  ASSIGN_OR_RETURN(geometry.eps, ReadEps(config["rms_norm_eps"], options.default_eps));
  return geometry;
}

// Returns whether each layer has sliding-window attention.
absl::StatusOr<std::vector<bool>> ReadSlidingLayers(const JsonNode& config,
                                                    const DecoderOptions& options,
                                                    const Geometry& geometry) {
  if (geometry.window == 0 && !options.default_rope.sliding_theta) {
    return std::vector<bool>(geometry.layers, false);
  }
  ASSIGN_OR_RETURN(
      std::vector<bool> slides,
      ReadLayerTypes(config, geometry.layers, "sliding_attention", options.first_window_layer,
                     options.full_layer_period.value_or(INT_MAX)));
  if (options.last_layer_is_full) slides.back() = false;
  return slides;
}

AttentionLayerSpec Attention(int layer, const Geometry& geometry, const Heads& heads,
                             const DecoderOptions& options) {
  const std::string prefix = LayerModule(layer, "self_attn.");
  const int hidden = geometry.hidden;
  const int query_size = heads.query * heads.dim, kv_size = heads.kv * heads.dim;
  AttentionLayerSpec attention{
      .norm = MakeNorm(LayerModule(layer, "input_layernorm"), hidden, geometry.eps),
      .query_heads = heads.query,
      .kv_heads = heads.kv,
      .head_dim = heads.dim,
      .query = MakeProjection(prefix + "q_proj", query_size * (options.gated_attention ? 2 : 1),
                              hidden, options.qkv_bias),
      .key = MakeProjection(prefix + "k_proj", kv_size, hidden, options.qkv_bias),
      .value = MakeProjection(prefix + "v_proj", kv_size, hidden, options.qkv_bias),
      .output = MakeProjection(prefix + "o_proj", hidden, query_size, options.output_bias),
      .scale = static_cast<float>(1 / std::sqrt(heads.dim)),
      .gated = options.gated_attention,
  };
  if (options.query_key_norms) {
    attention.query_norm = MakeNorm(prefix + "q_norm", heads.dim, geometry.eps);
    attention.key_norm = MakeNorm(prefix + "k_norm", heads.dim, geometry.eps);
  }
  return attention;
}

FeedForwardLayerSpec FeedForward(int layer, const Geometry& geometry,
                                 const DecoderOptions& options) {
  const std::string prefix = LayerModule(layer, options.feed_forward_module) + ".";
  const bool bias = options.feed_forward_bias;
  const int hidden = geometry.hidden;
  return {
      .norm = MakeNorm(LayerModule(layer, "post_attention_layernorm"), hidden, geometry.eps),
      .width = geometry.width,
      .activation = geometry.activation,
      .gate = MakeProjection(prefix + "gate_proj", geometry.width, hidden, bias),
      .up = MakeProjection(prefix + "up_proj", geometry.width, hidden, bias),
      .down = MakeProjection(prefix + "down_proj", hidden, geometry.width, bias),
  };
}

}  // namespace

absl::StatusOr<Heads> ReadHeads(const JsonNode& kv_heads, const JsonNode& head_dim, Heads heads) {
  ASSIGN_OR_RETURN(heads.kv, ReadCount(kv_heads, heads.kv, kMaxHeads));
  if (heads.query % heads.kv != 0) {
    return kv_heads.Error("(", heads.kv, ") must divide num_attention_heads (", heads.query, ")");
  }
  ASSIGN_OR_RETURN(heads.dim, head_dim.GetOr(heads.dim));
  if (heads.dim < 8 || heads.dim > kMaxHeadDim || heads.dim % 8 != 0) {
    return head_dim.Error(head_dim.present() ? "" : "(hidden_size / num_attention_heads) ", "is ",
                          heads.dim, "; only multiples of 8 up to ", kMaxHeadDim, " are supported");
  }
  return heads;
}

absl::StatusOr<ModelSpec> ReadDecoder(const JsonNode& config, const DecoderOptions& options) {
  ASSIGN_OR_RETURN(const Geometry geometry, ReadGeometry(config, options));
  ASSIGN_OR_RETURN(const std::vector<bool> slides, ReadSlidingLayers(config, options, geometry));

  ModelSpec model{.hidden_size = geometry.hidden, .max_context = INT_MAX};
  ASSIGN_OR_RETURN(
      model.vocabulary_size,
      ReadCount(config["vocab_size"], options.default_vocabulary_size, kMaxVocabulary));
  ASSIGN_OR_RETURN(model.tied_head, config["tie_word_embeddings"].GetOr(options.default_tied));
  model.embedding = {"model.embed_tokens.weight", model.vocabulary_size, geometry.hidden,
                     MatrixSpec::Role::kEmbedding};
  for (int index = 0; index < geometry.layers; ++index) {
    Heads heads = geometry.heads;
    if (options.layer_heads) {
      ASSIGN_OR_RETURN(heads, options.layer_heads(index, slides[index], heads));
    }
    ASSIGN_OR_RETURN(const RopeConfig rope, ReadRope(config, options.default_rope, slides[index],
                                                     heads.dim, geometry.max_positions));
    model.max_context = std::min(model.max_context, rope.max_context);

    LayerSpec& layer = model.layers.emplace_back();
    layer.mixer = Attention(index, geometry, heads, options);
    layer.attention().rotation = rope.rotation;
    layer.attention().query_factor = rope.query_factor;
    layer.attention().window = slides[index] ? geometry.window : 0;
    layer.feed_forward = FeedForward(index, geometry, options);
  }
  model.final_norm = MakeNorm("model.norm", geometry.hidden, geometry.eps);
  model.head = {"lm_head.weight", model.vocabulary_size, geometry.hidden, MatrixSpec::Role::kHead};
  return model;
}

absl::StatusOr<std::vector<bool>> ReadLayerTypes(const JsonNode& config, int layers,
                                                 const std::string& type, int first,
                                                 int full_period) {
  const JsonNode layer_types = config["layer_types"];
  ASSIGN_OR_RETURN(const std::vector<JsonNode> types, layer_types.Items());
  if (layer_types.present() && types.size() != layers) {
    return layer_types.Error("has ", types.size(), " entries, but num_hidden_layers is ", layers);
  }
  std::vector<bool> marked(layers);
  for (int layer = 0; layer < layers; ++layer) {
    if (!layer_types.present()) {
      marked[layer] = layer >= first && (layer + 1) % full_period != 0;
      continue;
    }
    ASSIGN_OR_RETURN(const std::string listed, types[layer].Get<std::string>());
    marked[layer] = listed == type;
    if (!marked[layer] && listed != "full_attention") {
      return types[layer].Error("must be full_attention or ", type, ", but is ", listed);
    }
  }
  return marked;
}

absl::Status ReadAttentionBias(const JsonNode& config, DecoderOptions& options) {
  ASSIGN_OR_RETURN(options.qkv_bias, config["attention_bias"].GetOr(false));
  options.output_bias = options.qkv_bias;
  return absl::OkStatus();
}

std::string LayerModule(int layer, const std::string& module) {
  return absl::StrCat("model.layers.", layer, ".", module);
}

ProjectionSpec MakeProjection(const std::string& module, int rows, int columns, bool bias) {
  ProjectionSpec projection{.weight = {module + ".weight", rows, columns}};
  if (bias) projection.bias = VectorSpec{module + ".bias", rows, VectorSpec::Role::kBias};
  return projection;
}

NormSpec MakeNorm(const std::string& module, int size, float eps) {
  return {.weight = {module + ".weight", size}, .eps = eps};
}

}  // namespace nibble
