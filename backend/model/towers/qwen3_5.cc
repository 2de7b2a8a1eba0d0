// The tower of Qwen3.5 and its successors: a plain ViT with biases, whose last patches are joined.
#include <algorithm>
#include <climits>
#include <cmath>

#include "backend/model/config.h"
#include "backend/model/decoder.h"
#include "backend/model/towers/readers.h"

namespace nibble {
namespace {

constexpr float kEps = 1e-6f;
constexpr PixelDefaults kClipPixels = {
    true, {0.48145466, 0.4578275, 0.40821073}, {0.26862954, 0.26130258, 0.27577711}};

TowerNormSpec LayerNorm(const std::string& module, int size) {
  return {size, kEps, TensorSpec{module + ".weight", {size}}, TensorSpec{module + ".bias", {size}}};
}

TowerLinearSpec Linear(const std::string& module, int rows, int columns) {
  return {{module + ".weight", rows, columns}, TensorSpec{module + ".bias", {rows}}};
}

absl::Status ReadEmbedding(const JsonNode& vision, TowerSpec& tower) {
  const int hidden = tower.hidden_size, side = tower.patch_side;
  ASSIGN_OR_RETURN(const int frames, ReadCount(vision["temporal_patch_size"], 2, kMaxMerge));
  tower.patch_weight =
      TensorSpec{"visual.patch_embed.proj.weight", {hidden, 3, frames, side, side}};
  tower.patch_bias = {"visual.patch_embed.proj.bias", {hidden}};

  const JsonNode count = vision["num_position_embeddings"];
  ASSIGN_OR_RETURN(const int positions, ReadCount(count, 2304, kMaxWidth));
  tower.positions = {"visual.pos_embed.weight", {positions, hidden}};
  tower.position_side = static_cast<int>(std::lround(std::sqrt(positions)));
  if (tower.position_side * tower.position_side == positions) return absl::OkStatus();
  return count.Error("must be a square, but is ", positions);
}

absl::Status ReadLayers(const JsonNode& vision, TowerSpec& tower) {
  const int hidden = tower.hidden_size;
  const JsonNode heads = vision["num_heads"];
  ASSIGN_OR_RETURN(tower.query_heads, ReadCount(heads, 16, kMaxHeads));
  if (hidden % tower.query_heads != 0) return heads.Error("must divide hidden_size (", hidden, ")");
  tower.kv_heads = tower.query_heads;
  tower.head_dim = hidden / tower.query_heads;
  RETURN_IF_ERROR(CheckHeads(heads, tower));
  tower.attention_scale = 1 / std::sqrt(static_cast<float>(tower.head_dim));
  ASSIGN_OR_RETURN(tower.rope_theta, ReadAxialTheta(vision, 10000));

  RETURN_IF_ERROR(CheckTanhGelu(vision["hidden_act"]));
  ASSIGN_OR_RETURN(const int width, ReadCount(vision["intermediate_size"], 4304, kMaxWidth));
  ASSIGN_OR_RETURN(const int depth, ReadCount(vision["depth"], 27, kMaxLayers));
  for (int index = 0; index < depth; ++index) {
    const std::string block = absl::StrCat("visual.blocks.", index, ".");
    tower.layers.push_back({.attention_norm = LayerNorm(block + "norm1", hidden),
                            .mlp_norm = LayerNorm(block + "norm2", hidden),
                            .qkv = {Linear(block + "attn.qkv", 3 * hidden, hidden)},
                            .output = Linear(block + "attn.proj", hidden, hidden),
                            .gate = Linear(block + "mlp.linear_fc1", width, hidden),
                            .down = Linear(block + "mlp.linear_fc2", hidden, width)});
  }
  return absl::OkStatus();
}

// The two "edges" are areas. The older keys win over them, as in transformers.
absl::Status ReadProcessor(const JsonNode& processor, TowerSpec& tower) {
  RETURN_IF_ERROR(CheckAgrees(processor["patch_size"], 14, tower.patch_side));
  RETURN_IF_ERROR(CheckAgrees(processor["merge_size"], 2, tower.merge));
  const auto read_area = [&](const char* older, const char* edge, int fallback) {
    const JsonNode node = processor[older].present() ? processor[older] : processor["size"][edge];
    return ReadCount(node, fallback, INT_MAX);
  };
  ASSIGN_OR_RETURN(tower.format.min_pixels, read_area("min_pixels", "shortest_edge", 56 * 56));
  ASSIGN_OR_RETURN(tower.format.max_pixels, read_area("max_pixels", "longest_edge", 784 * 1280));
  return ReadPixelScaling(processor, kClipPixels, tower);
}

// The axes take turns among the pairs, until the row and the column have had their sections.
absl::StatusOr<std::vector<int32_t>> ReadDecoderAxes(const JsonNode& text,
                                                     const ModelSpec& decoder) {
  constexpr char kKey[] = "mrope_section";
  const JsonNode older = text["rope_scaling"][kKey];
  const JsonNode node = older.present() ? older : text["rope_parameters"][kKey];
  std::array<int, 3> sections = {11, 11, 10};
  ASSIGN_OR_RETURN(const std::vector<JsonNode> items, node.Items());
  if (node.present() && items.size() != 3) return node.Error("must have 3 numbers");
  for (size_t axis = 0; axis < items.size(); ++axis) {
    ASSIGN_OR_RETURN(sections[axis], items[axis].Get<int>());
  }
  const auto layer = std::ranges::find_if(decoder.layers, &LayerSpec::has_attention);
  std::vector<int32_t> axes(layer->attention().rotation.rotary_dim / 2);
  for (int pair = 0; pair < std::ssize(axes); ++pair) {
    axes[pair] = pair / 3 < sections[pair % 3] ? pair % 3 : 0;
  }
  return axes;
}

}  // namespace

absl::StatusOr<TowerSpec> ReadQwen35Tower(const JsonNode& config, const JsonNode& processor,
                                          const ModelSpec& decoder) {
  const JsonNode vision = config["vision_config"];
  TowerSpec tower;
  ASSIGN_OR_RETURN(tower.hidden_size, ReadCount(vision["hidden_size"], 1152, kMaxWidth));
  ASSIGN_OR_RETURN(tower.patch_side, ReadCount(vision["patch_size"], 16, kMaxPatchSide));
  ASSIGN_OR_RETURN(tower.merge, ReadCount(vision["spatial_merge_size"], 2, kMaxMerge));
  RETURN_IF_ERROR(ReadEmbedding(vision, tower));
  RETURN_IF_ERROR(ReadLayers(vision, tower));
  const int joined = tower.hidden_size * tower.token_patches();
  tower.ending = PatchMergerSpec{LayerNorm("visual.merger.norm", tower.hidden_size),
                                 Linear("visual.merger.linear_fc1", joined, joined),
                                 Linear("visual.merger.linear_fc2", decoder.hidden_size, joined)};

  RETURN_IF_ERROR(ReadProcessor(processor, tower));
  ASSIGN_OR_RETURN(tower.format.placeholder,
                   ReadTokenId(config["image_token_id"], 248056, decoder));
  tower.lookup_token = tower.format.placeholder;
  ASSIGN_OR_RETURN(tower.decoder_axes, ReadDecoderAxes(config["text_config"], decoder));
  return tower;
}

}  // namespace nibble
