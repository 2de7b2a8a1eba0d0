// The tower of Gemma 4: layers like its decoder's, whose last patches are averaged.
#include <cmath>

#include "backend/model/config.h"
#include "backend/model/decoder.h"
#include "backend/model/towers/readers.h"

namespace nibble {
namespace {

absl::Status ReadEmbedding(const JsonNode& vision, TowerSpec& tower) {
  const std::string module = "vision_tower.patch_embedder.";
  const int hidden = tower.hidden_size;
  tower.patch_weight = MatrixSpec{module + "input_proj.weight", hidden, tower.patch_values()};
  tower.position_table = PositionTable::kAxes;
  ASSIGN_OR_RETURN(tower.position_side,
                   ReadCount(vision["position_embedding_size"], 10240, kMaxWidth));
  tower.positions = {module + "position_embedding_table", {2, tower.position_side, hidden}};
  return absl::OkStatus();
}

absl::Status ReadAttention(const JsonNode& vision, TowerSpec& tower) {
  ASSIGN_OR_RETURN(tower.query_heads, ReadCount(vision["num_attention_heads"], 12, kMaxHeads));
  ASSIGN_OR_RETURN(tower.kv_heads, ReadCount(vision["num_key_value_heads"], 12, kMaxHeads));
  ASSIGN_OR_RETURN(tower.head_dim, ReadCount(vision["head_dim"], 64, kMaxWidth));
  tower.attention_scale = 1;
  tower.rope_parts = 2;
  ASSIGN_OR_RETURN(tower.rope_theta, ReadAxialTheta(vision, 100));
  return CheckHeads(vision, tower);
}

absl::Status ReadLayers(const JsonNode& vision, float eps, TowerSpec& tower) {
  RETURN_IF_ERROR(CheckTanhGelu(vision["hidden_activation"]));
  ASSIGN_OR_RETURN(const int width, ReadCount(vision["intermediate_size"], 3072, kMaxWidth));
  ASSIGN_OR_RETURN(const int layers, ReadCount(vision["num_hidden_layers"], 16, kMaxLayers));
  ASSIGN_OR_RETURN(const bool clamps, vision["use_clipped_linears"].GetOr(false));
  const int hidden = tower.hidden_size, head_dim = tower.head_dim;
  const int queries = tower.query_heads * head_dim, keys = tower.kv_heads * head_dim;
  for (int index = 0; index < layers; ++index) {
    const std::string layer = absl::StrCat("vision_tower.encoder.layers.", index, ".");
    const auto norm = [&](const char* module, int size) {
      return TowerNormSpec{size, eps, TensorSpec{layer + module + ".weight", {size}}};
    };
    const auto linear = [&](const char* module, int rows, int columns) {
      const auto bound = [&](const char* name) { return TensorSpec{layer + module + name}; };
      TowerLinearSpec spec{{layer + module + ".linear.weight", rows, columns}};
      if (clamps) {
        spec.bounds = std::array{bound(".input_min"), bound(".input_max"), bound(".output_min"),
                                 bound(".output_max")};
      }
      return spec;
    };
    tower.layers.push_back({.attention_norm = norm("input_layernorm", hidden),
                            .mlp_norm = norm("pre_feedforward_layernorm", hidden),
                            .qkv = {linear("self_attn.q_proj", queries, hidden),
                                    linear("self_attn.k_proj", keys, hidden),
                                    linear("self_attn.v_proj", keys, hidden)},
                            .query_norm = norm("self_attn.q_norm", head_dim),
                            .key_norm = norm("self_attn.k_norm", head_dim),
                            .value_norm = TowerNormSpec{head_dim, eps},
                            .output = linear("self_attn.o_proj", hidden, queries),
                            .gate = linear("mlp.gate_proj", width, hidden),
                            .up = linear("mlp.up_proj", width, hidden),
                            .down = linear("mlp.down_proj", hidden, width),
                            .attention_post_norm = norm("post_attention_layernorm", hidden),
                            .mlp_post_norm = norm("post_feedforward_layernorm", hidden)});
  }
  return absl::OkStatus();
}

absl::StatusOr<PatchPoolerSpec> ReadPooler(const JsonNode& vision, int hidden, float eps,
                                           int output_size) {
  PatchPoolerSpec pooler{
      .factor = std::sqrt(static_cast<float>(hidden)),
      .norm = {hidden, eps},
      .output = {{"embed_vision.embedding_projection.weight", output_size, hidden}}};
  ASSIGN_OR_RETURN(const bool standardizes, vision["standardize"].GetOr(false));
  if (standardizes) {
    pooler.bias = {"vision_tower.std_bias", {hidden}};
    pooler.scale = {"vision_tower.std_scale", {hidden}};
  }
  return pooler;
}

absl::Status ReadProcessor(const JsonNode& processor, TowerSpec& tower) {
  RETURN_IF_ERROR(CheckAgrees(processor["patch_size"], 16, tower.patch_side));
  RETURN_IF_ERROR(CheckAgrees(processor["pooling_kernel_size"], 3, tower.merge));
  ASSIGN_OR_RETURN(const int64_t budget, ReadCount(processor["max_soft_tokens"], 280, kMaxWidth));
  tower.format.fit = ImageFormat::Fit::kFill;
  tower.format.max_pixels = budget * tower.token_patches() * tower.patch_side * tower.patch_side;
  RETURN_IF_ERROR(ReadPixelScaling(processor, {false, {0, 0, 0}, {1, 1, 1}}, tower));
  // The tower itself turns each value x into 2x - 1.
  for (float& scale : tower.pixel_scale) scale *= 2;
  for (float& shift : tower.pixel_shift) shift = 2 * shift - 1;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TowerSpec> ReadGemma4Tower(const JsonNode& config, const JsonNode& processor,
                                          const ModelSpec& decoder) {
  const JsonNode vision = config["vision_config"], text = config["text_config"];
  TowerSpec tower;
  ASSIGN_OR_RETURN(tower.hidden_size, ReadCount(vision["hidden_size"], 768, kMaxWidth));
  ASSIGN_OR_RETURN(tower.patch_side, ReadCount(vision["patch_size"], 16, kMaxPatchSide));
  ASSIGN_OR_RETURN(tower.merge, ReadCount(vision["pooling_kernel_size"], 3, kMaxMerge));
  ASSIGN_OR_RETURN(const float eps, ReadScale(vision["rms_norm_eps"], 1e-6));
  RETURN_IF_ERROR(ReadEmbedding(vision, tower));
  RETURN_IF_ERROR(ReadAttention(vision, tower));
  RETURN_IF_ERROR(ReadLayers(vision, eps, tower));
  ASSIGN_OR_RETURN(tower.ending, ReadPooler(vision, tower.hidden_size, eps, decoder.hidden_size));

  RETURN_IF_ERROR(ReadProcessor(processor, tower));
  ImageFormat& format = tower.format;
  ASSIGN_OR_RETURN(format.placeholder, ReadTokenId(config["image_token_id"], 258880, decoder));
  ASSIGN_OR_RETURN(format.opening, ReadTokenId(config["boi_token_id"], 255999, decoder));
  ASSIGN_OR_RETURN(format.closing, ReadTokenId(config["eoi_token_id"], 258882, decoder));
  ASSIGN_OR_RETURN(tower.lookup_token, ReadTokenId(text["pad_token_id"], 0, decoder));
  // The decoder's reader has refused every text but "vision".
  tower.two_way = text["use_bidirectional_attention"].is_string();
  return tower;
}

}  // namespace nibble
