#include "backend/model/decoder.h"

#include <climits>
#include <cmath>
#include <string>
#include <vector>

#include "backend/model/config.h"
#include "backend/model/rope_config.h"

namespace nibble {
namespace {

// Far above any real model, and low enough that no product of two overflows.
constexpr int kMaxLayers = 4096, kMaxHeads = 4096, kMaxWidth = 1 << 20, kMaxVocabulary = 1 << 24;
constexpr int kMaxHeadDim = 256;

// What all layers have in common.
struct Geometry {
  int layers = 0, hidden = 0, width = 0, heads = 0, kv_heads = 0, head_dim = 0;
  float eps = 0;
  Activation activation = Activation::kSilu;
  RopeConfig rope;
};

absl::StatusOr<Activation> ReadActivation(const JsonNode& node) {
  ASSIGN_OR_RETURN(const std::string name, node.GetOr<std::string>("silu"));
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::kGeluTanh;
  return node.Error("is \"", name,
                    "\", which is not supported; use a model with silu or gelu_pytorch_tanh");
}

absl::Status ReadHeads(const JsonNode& config, const DecoderOptions& options, Geometry& geometry) {
  ASSIGN_OR_RETURN(geometry.heads, ReadCount(config["num_attention_heads"], 32, kMaxHeads));

  // To transformers, null is as many as query heads, whatever the family's default.
  const JsonNode kv_heads = config["num_key_value_heads"];
  const int default_kv_heads = config.Has("num_key_value_heads")
                                   ? geometry.heads
                                   : options.default_kv_heads.value_or(geometry.heads);
  ASSIGN_OR_RETURN(geometry.kv_heads, ReadCount(kv_heads, default_kv_heads, kMaxHeads));
  if (geometry.heads % geometry.kv_heads != 0) {
    return kv_heads.Error("(", geometry.kv_heads, ") must divide num_attention_heads (",
                          geometry.heads, ")");
  }

  const JsonNode head_dim = config["head_dim"];
  ASSIGN_OR_RETURN(
      geometry.head_dim,
      head_dim.GetOr(options.default_head_dim.value_or(geometry.hidden / geometry.heads)));
  if (geometry.head_dim < 8 || geometry.head_dim > kMaxHeadDim || geometry.head_dim % 8 != 0) {
    return head_dim.Error(head_dim.present() ? "" : "(hidden_size / num_attention_heads) ", "is ",
                          geometry.head_dim, "; only multiples of 8 up to ", kMaxHeadDim,
                          " are supported");
  }
  return absl::OkStatus();
}

absl::StatusOr<Geometry> ReadGeometry(const JsonNode& config, const DecoderOptions& options) {
  Geometry geometry;
  ASSIGN_OR_RETURN(geometry.layers, ReadCount(config["num_hidden_layers"], 32, kMaxLayers));
  ASSIGN_OR_RETURN(geometry.hidden, ReadCount(config["hidden_size"], 4096, kMaxWidth));
  ASSIGN_OR_RETURN(geometry.width,
                   ReadCount(config["intermediate_size"], options.default_width, kMaxWidth));
  RETURN_IF_ERROR(ReadHeads(config, options, geometry));
  ASSIGN_OR_RETURN(geometry.activation, ReadActivation(config["hidden_act"]));

  const JsonNode eps_node = config["rms_norm_eps"];
  ASSIGN_OR_RETURN(const double eps, eps_node.GetOr(1e-6));
  if (!(eps >= 0 && eps <= 1)) return eps_node.Error("must be from 0 to 1, but is ", eps);
  geometry.eps = static_cast<float>(eps);

  ASSIGN_OR_RETURN(const int max_positions, ReadCount(config["max_position_embeddings"],
                                                      options.default_max_positions, INT_MAX));
  ASSIGN_OR_RETURN(geometry.rope, ReadRope(config, geometry.head_dim, max_positions));
  return geometry;
}

// One for each layer.
absl::StatusOr<std::vector<int>> ReadWindows(const JsonNode& config, const DecoderOptions& options,
                                             int layers) {
  std::vector<int> windows(layers, 0);
  // Here null and absent differ: null is no window, and absent is the default one.
  const JsonNode size = config["sliding_window"];
  if (!options.windows || (config.Has("sliding_window") && !size.present())) return windows;
  ASSIGN_OR_RETURN(const int window, ReadCount(size, 4096, INT_MAX));

  const JsonNode layer_types = config["layer_types"];
  ASSIGN_OR_RETURN(const std::vector<JsonNode> types, layer_types.Items());
  if (layer_types.present() && types.size() != layers) {
    return layer_types.Error("has ", types.size(), " entries, but num_hidden_layers is ", layers);
  }
  for (int layer = 0; layer < layers; ++layer) {
    bool slides = layer >= options.first_window_layer;
    if (layer_types.present()) {
      ASSIGN_OR_RETURN(const std::string type, types[layer].Get<std::string>());
      slides = type == "sliding_attention";
      if (!slides && type != "full_attention") {
        return types[layer].Error("must be full_attention or sliding_attention, but is ", type);
      }
    }
    if (slides) windows[layer] = window;
  }
  return windows;
}

ProjectionSpec Projection(const std::string& module, int rows, int columns, bool bias) {
  ProjectionSpec projection{.weight = {module + ".weight", rows, columns}};
  if (bias) projection.bias = VectorSpec{module + ".bias", rows, VectorSpec::Role::kBias};
  return projection;
}

NormSpec Norm(const std::string& module, int size, float eps) {
  return {.weight = {module + ".weight", size}, .eps = eps};
}

AttentionLayerSpec Attention(const std::string& layer, const Geometry& geometry,
                             const DecoderOptions& options, int window) {
  const std::string prefix = layer + "self_attn.";
  const int query_size = geometry.heads * geometry.head_dim;
  const int kv_size = geometry.kv_heads * geometry.head_dim;
  AttentionLayerSpec attention{
      .norm = Norm(layer + "input_layernorm", geometry.hidden, geometry.eps),
      .query_heads = geometry.heads,
      .kv_heads = geometry.kv_heads,
      .head_dim = geometry.head_dim,
      .query = Projection(prefix + "q_proj", query_size, geometry.hidden, options.qkv_bias),
      .key = Projection(prefix + "k_proj", kv_size, geometry.hidden, options.qkv_bias),
      .value = Projection(prefix + "v_proj", kv_size, geometry.hidden, options.qkv_bias),
      .output = Projection(prefix + "o_proj", geometry.hidden, query_size, options.output_bias),
      .rotation = geometry.rope.rotation,
      .scale = static_cast<float>(1 / std::sqrt(geometry.head_dim)),
      .window = window,
  };
  if (options.query_key_norms) {
    attention.query_norm = Norm(prefix + "q_norm", geometry.head_dim, geometry.eps);
    attention.key_norm = Norm(prefix + "k_norm", geometry.head_dim, geometry.eps);
  }
  return attention;
}

FeedForwardLayerSpec FeedForward(const std::string& layer, const Geometry& geometry, bool bias) {
  return {
      .norm = Norm(layer + "post_attention_layernorm", geometry.hidden, geometry.eps),
      .width = geometry.width,
      .activation = geometry.activation,
      .gate = Projection(layer + "mlp.gate_proj", geometry.width, geometry.hidden, bias),
      .up = Projection(layer + "mlp.up_proj", geometry.width, geometry.hidden, bias),
      .down = Projection(layer + "mlp.down_proj", geometry.hidden, geometry.width, bias),
  };
}

}  // namespace

absl::StatusOr<ModelSpec> ReadDecoder(const JsonNode& config, const DecoderOptions& options) {
  ASSIGN_OR_RETURN(const Geometry geometry, ReadGeometry(config, options));
  ASSIGN_OR_RETURN(const std::vector<int> windows, ReadWindows(config, options, geometry.layers));

  ModelSpec model;
  model.hidden_size = geometry.hidden;
  model.max_context = geometry.rope.max_context;
  ASSIGN_OR_RETURN(
      model.vocabulary_size,
      ReadCount(config["vocab_size"], options.default_vocabulary_size, kMaxVocabulary));
  ASSIGN_OR_RETURN(model.tied_head, config["tie_word_embeddings"].GetOr(false));
  model.embedding = {"model.embed_tokens.weight", model.vocabulary_size, geometry.hidden,
                     MatrixSpec::Role::kEmbedding};
  for (int index = 0; index < geometry.layers; ++index) {
    const std::string layer = absl::StrCat("model.layers.", index, ".");
    model.layers.push_back({Attention(layer, geometry, options, windows[index]),
                            FeedForward(layer, geometry, options.feed_forward_bias)});
  }
  model.final_norm = Norm("model.norm", geometry.hidden, geometry.eps);
  model.head = {"lm_head.weight", model.vocabulary_size, geometry.hidden, MatrixSpec::Role::kHead};
  return model;
}

}  // namespace nibble
