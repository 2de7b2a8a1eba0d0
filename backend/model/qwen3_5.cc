// Qwen3.5 and its successors, dense and mixture: most layers have Gated DeltaNet in place of
// attention.
#include <algorithm>

#include "backend/model/config.h"
#include "backend/model/families.h"
#include "backend/model/mixture.h"

namespace nibble {
namespace {

DecoderOptions CommonOptions() {
  return {
      .default_vocabulary_size = 248320,
      .default_width = 12288,
      .default_max_positions = 32768,
      .default_heads = 16,
      .default_kv_heads = 4,
      .default_head_dim = 256,
      .default_rope = {.leading_fraction = 0.25},
      .query_key_norms = true,
      .gated_attention = true,
  };
}

absl::StatusOr<RecurrentHeads> ReadRecurrentHeads(const JsonNode& config) {
  RecurrentHeads heads{};
  const JsonNode key_heads = config["linear_num_key_heads"];
  ASSIGN_OR_RETURN(heads.key_heads, ReadCount(key_heads, 16, kMaxHeads));
  ASSIGN_OR_RETURN(heads.value_heads, ReadCount(config["linear_num_value_heads"], 32, kMaxHeads));
  if (heads.value_heads % heads.key_heads != 0) {
    return key_heads.Error("(", heads.key_heads, ") must divide linear_num_value_heads (",
                           heads.value_heads, ")");
  }
  const JsonNode key_dim = config["linear_key_head_dim"];
  ASSIGN_OR_RETURN(heads.dim, key_dim.GetOr(128));
  if (!heads.has_usable_dim()) {
    return key_dim.Error("is ", heads.dim, "; only ", RecurrentHeads::kDims, " is supported");
  }
  const JsonNode value_dim_node = config["linear_value_head_dim"];
  ASSIGN_OR_RETURN(const int value_dim, value_dim_node.GetOr(128));
  if (value_dim != heads.dim) {
    return value_dim_node.Error("(", value_dim, ") must equal linear_key_head_dim (", heads.dim,
                                ")");
  }
  return heads;
}

absl::Status CheckConvolution(const JsonNode& config, Activation activation) {
  const JsonNode width_node = config["linear_conv_kernel_dim"];
  ASSIGN_OR_RETURN(const int width, width_node.GetOr(kConvolutionWidth));
  if (width != kConvolutionWidth) {
    return width_node.Error("is ", width, "; only ", kConvolutionWidth, " is supported");
  }
  if (activation != Activation::kSilu) {
    return config["hidden_act"].Error("must be silu for this model_type");
  }
  return absl::OkStatus();
}

// Whether each layer is recurrent.
absl::StatusOr<std::vector<bool>> ReadRecurrentLayers(const JsonNode& config, int layers) {
  const JsonNode interval = config["full_attention_interval"];
  ASSIGN_OR_RETURN(const int period, ReadCount(interval, 4, kMaxLayers));
  ASSIGN_OR_RETURN(std::vector<bool> recurrent,
                   ReadLayerTypes(config, layers, "linear_attention", 0, period));
  if (std::ranges::count(recurrent, false) > 0) return recurrent;
  return (config["layer_types"].present() ? config["layer_types"] : interval)
      .Error("leaves none of the ", layers,
             " layers with full_attention; at least one must have it");
}

RecurrenceLayerSpec Recurrence(int layer, const RecurrentHeads& heads, const NormSpec& norm) {
  using Role = VectorSpec::Role;
  const std::string prefix = LayerModule(layer, "linear_attn.");
  const int hidden = norm.weight.size;
  return {
      .norm = norm,
      .heads = heads,
      .qkv = MakeProjection(prefix + "in_proj_qkv", heads.channels(), hidden),
      .gate = MakeProjection(prefix + "in_proj_z", heads.value_width(), hidden),
      .decay = MakeProjection(prefix + "in_proj_a", heads.value_heads, hidden),
      .beta = MakeProjection(prefix + "in_proj_b", heads.value_heads, hidden),
      .output = MakeProjection(prefix + "out_proj", hidden, heads.value_width()),
      .convolution = {prefix + "conv1d.weight", heads.channels() * kConvolutionWidth,
                      Role::kConvolution},
      .decay_log = {prefix + "A_log", heads.value_heads, Role::kDecayLog},
      .decay_bias = {prefix + "dt_bias", heads.value_heads, Role::kDecayBias},
      .head_norm = MakeNorm(prefix + "norm", heads.dim, norm.eps),
  };
}

absl::StatusOr<ModelSpec> ReadHybrid(const JsonNode& config, DecoderOptions options) {
  RETURN_IF_ERROR(ReadAttentionBias(config, options));
  ASSIGN_OR_RETURN(ModelSpec model, ReadDecoder(config, options));
  ASSIGN_OR_RETURN(const RecurrentHeads heads, ReadRecurrentHeads(config));
  RETURN_IF_ERROR(CheckConvolution(config, model.layers[0].feed_forward->activation));
  ASSIGN_OR_RETURN(const std::vector<bool> recurrent,
                   ReadRecurrentLayers(config, static_cast<int>(model.layers.size())));

  model.final_norm.weight.offset = 1;  // Every norm but a recurrent head's multiplies by 1 + w.
  for (int index = 0; index < std::ssize(model.layers); ++index) {
    LayerSpec& layer = model.layers[index];
    AttentionLayerSpec& attention = layer.attention();
    for (NormSpec* norm : {&attention.norm, &*attention.query_norm, &*attention.key_norm,
                           &layer.feed_forward->norm}) {
      norm->weight.offset = 1;
    }
    if (recurrent[index]) layer.mixer = Recurrence(index, heads, attention.norm);
  }
  return model;
}

}  // namespace

absl::StatusOr<ModelSpec> ReadQwen35(const JsonNode& config) {
  return ReadHybrid(config, CommonOptions());
}

DecoderOptions Qwen35MoeOptions() {
  DecoderOptions options = CommonOptions();
  options.default_layers = 40;
  options.default_hidden = 2048;
  options.default_kv_heads = 2;
  // Each layer's MLP is its shared expert.
  options.default_width = 512;
  options.width_key = "shared_expert_intermediate_size";
  options.feed_forward_module = "mlp.shared_expert";
  return options;
}

absl::StatusOr<ModelSpec> ReadQwen35MoeDecoder(const JsonNode& config,
                                               const DecoderOptions& options, int default_experts,
                                               int default_top_k) {
  ASSIGN_OR_RETURN(ModelSpec model, ReadHybrid(config, options));
  MixtureOptions mixture{.router = "mlp.gate",
                         .experts = "mlp.experts",
                         .default_experts = default_experts,
                         .default_top_k = default_top_k};
  ASSIGN_OR_RETURN(mixture.width, ReadCount(config["moe_intermediate_size"], 512, kMaxWidth));
  for (int index = 0; index < std::ssize(model.layers); ++index) {
    LayerSpec& layer = model.layers[index];
    layer.feed_forward->output_gate =
        MakeProjection(LayerModule(index, "mlp.shared_expert_gate"), 1, model.hidden_size);
    ASSIGN_OR_RETURN(layer.mixture, ReadMixture(config, mixture, index, *layer.feed_forward));
  }
  return model;
}

absl::StatusOr<ModelSpec> ReadQwen35Moe(const JsonNode& config) {
  return ReadQwen35MoeDecoder(config, Qwen35MoeOptions(), /*default_experts=*/256,
                              /*default_top_k=*/8);
}

}  // namespace nibble
