#include "backend/model/towers/tower_spec.h"

#include <algorithm>

#include "backend/model/towers/readers.h"

namespace nibble {
namespace {

struct Family {
  const char* model_type;
  absl::StatusOr<TowerSpec> (*read)(const JsonNode& config, const JsonNode& processor,
                                    const ModelSpec& decoder);
};

constexpr Family kFamilies[] = {
    {"gemma4", ReadGemma4Tower},
    {"qwen3_5", ReadQwen35Tower},
    {"qwen3_5_moe", ReadQwen35Tower},
};

const Family* FamilyOf(const JsonNode& config) {
  const std::string type = config["model_type"].Get<std::string>().value_or("");
  const Family* found = std::ranges::find(kFamilies, type, &Family::model_type);
  return found == std::end(kFamilies) ? nullptr : found;
}

// Lists the tensors of a tower.
struct Inventory {
  std::vector<MatrixSpec> matrices;
  std::vector<TensorSpec> tensors;

  explicit Inventory(const TowerSpec& tower) {
    AddAll(tower.patch_weight, tower.patch_bias, tower.positions);
    for (const TowerLayerSpec& layer : tower.layers) {
      for (const TowerLinearSpec& linear : layer.qkv) Add(linear);
      AddAll(layer.attention_norm, layer.query_norm, layer.key_norm, layer.value_norm, layer.output,
             layer.attention_post_norm, layer.mlp_norm, layer.gate, layer.up, layer.down,
             layer.mlp_post_norm);
    }
    Add(tower.ending);
  }

  void Add(const MatrixSpec& matrix) { matrices.push_back(matrix); }
  void Add(const TensorSpec& tensor) { tensors.push_back(tensor); }
  void Add(const TowerNormSpec& norm) { AddAll(norm.weight, norm.bias); }
  void Add(const TowerLinearSpec& linear) {
    AddAll(linear.weight, linear.bias);
    if (linear.bounds) tensors.insert(tensors.end(), linear.bounds->begin(), linear.bounds->end());
  }
  void Add(const PatchMergerSpec& part) { AddAll(part.norm, part.hidden, part.output); }
  void Add(const PatchPoolerSpec& part) { AddAll(part.bias, part.scale, part.norm, part.output); }

  template <class Part>
  void Add(const std::optional<Part>& part) {
    if (part) Add(*part);
  }
  template <class... Forms>
  void Add(const std::variant<Forms...>& part) {
    std::visit([this](const auto& form) { this->Add(form); }, part);
  }
  template <class... Parts>
  void AddAll(const Parts&... parts) {
    (Add(parts), ...);
  }
};

}  // namespace

std::vector<MatrixSpec> TowerSpec::Matrices() const { return Inventory(*this).matrices; }
std::vector<TensorSpec> TowerSpec::Tensors() const { return Inventory(*this).tensors; }

bool HasTower(const JsonNode& config) {
  return FamilyOf(config) != nullptr && config["vision_config"].present();
}

absl::StatusOr<TowerSpec> ReadTowerSpec(const JsonNode& config, const JsonNode& processor,
                                        const ModelSpec& decoder, int max_tokens) {
  ASSIGN_OR_RETURN(TowerSpec tower, FamilyOf(config)->read(config, processor, decoder));
  tower.output_size = decoder.hidden_size;
  ImageFormat& format = tower.format;
  format.token_side = tower.patch_side * tower.merge;
  const int64_t token_pixels = int64_t{format.token_side} * format.token_side;
  format.max_pixels = std::clamp(format.max_pixels, token_pixels, max_tokens * token_pixels);
  format.min_pixels = std::min(format.min_pixels, format.max_pixels);
  // The narrowest image has all its tokens in one line.
  if (const int longest = format.max_tokens() * tower.merge;
      tower.position_table == PositionTable::kAxes && tower.position_side < longest) {
    return config["vision_config"].Error("has positions for ", tower.position_side,
                                         " patches, but a side of an image may have ", longest);
  }
  return tower;
}

}  // namespace nibble
