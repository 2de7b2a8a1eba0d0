#include "backend/model/towers/readers.h"

#include <cmath>
#include <vector>

#include "backend/model/config.h"
#include "kernels/spec/attention.h"

namespace nibble {
namespace {

constexpr int kBicubic = 3;  // Pillow's number for the filter.

// A number for all channels, or a list with one for each.
absl::StatusOr<std::array<double, 3>> ReadChannels(const JsonNode& node,
                                                   std::array<double, 3> values) {
  if (!node.present()) return values;
  std::vector<JsonNode> items(3, node);
  if (node.is_array()) {
    ASSIGN_OR_RETURN(items, node.Items());
  }
  if (items.size() != 3) return node.Error("must have 3 numbers, but has ", items.size());
  for (size_t channel = 0; channel < 3; ++channel) {
    ASSIGN_OR_RETURN(values[channel], items[channel].Get<double>());
    if (!(std::fabs(values[channel]) <= 1e9)) return node.Error("must be from -1e9 to 1e9");
  }
  return values;
}

}  // namespace

absl::Status ReadPixelScaling(const JsonNode& processor, const PixelDefaults& defaults,
                              TowerSpec& tower) {
  ASSIGN_OR_RETURN(const bool resizes, processor["do_resize"].GetOr(true));
  if (!resizes) return processor["do_resize"].Error("must be true");
  ASSIGN_OR_RETURN(const int filter, processor["resample"].GetOr(kBicubic));
  if (filter != kBicubic) {
    return processor["resample"].Error("is ", filter, "; only 3, which is bicubic, is supported");
  }

  ASSIGN_OR_RETURN(const bool rescales, processor["do_rescale"].GetOr(true));
  ASSIGN_OR_RETURN(const float factor,
                   rescales ? ReadScale(processor["rescale_factor"], 1.0 / 255) : 1.0f);
  ASSIGN_OR_RETURN(const bool normalizes, processor["do_normalize"].GetOr(defaults.normalizes));
  std::array<double, 3> mean = {0, 0, 0}, deviation = {1, 1, 1};
  if (normalizes) {
    ASSIGN_OR_RETURN(mean, ReadChannels(processor["image_mean"], defaults.mean));
    ASSIGN_OR_RETURN(deviation, ReadChannels(processor["image_std"], defaults.deviation));
  }
  for (size_t channel = 0; channel < 3; ++channel) {
    if (deviation[channel] < 1e-9) return processor["image_std"].Error("must be above 0");
    tower.pixel_scale[channel] = static_cast<float>(factor / deviation[channel]);
    tower.pixel_shift[channel] = static_cast<float>(-mean[channel] / deviation[channel]);
  }
  return absl::OkStatus();
}

absl::Status CheckAgrees(const JsonNode& node, int fallback, int towers_size) {
  ASSIGN_OR_RETURN(const int size, node.GetOr(fallback));
  if (size == towers_size) return absl::OkStatus();
  return node.Error("must be ", towers_size, ", as in config.json's vision_config, but is ", size);
}

absl::Status CheckHeads(const JsonNode& node, const TowerSpec& tower) {
  const AttentionParams params{.tokens = 1,
                               .rows = 1,
                               .page_entries = 1,
                               .query_heads = tower.query_heads,
                               .cache = {1, 1, tower.kv_heads, tower.head_dim},
                               .scale = 1};
  const absl::Status status = params.Validate();
  return status.ok() ? status : node.Error("is not usable: ", status.message());
}

absl::Status CheckTanhGelu(const JsonNode& node) {
  ASSIGN_OR_RETURN(const std::string name, node.GetOr<std::string>("gelu_pytorch_tanh"));
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return absl::OkStatus();
  return node.Error("is \"", name, "\"; only gelu_pytorch_tanh is supported");
}

absl::StatusOr<double> ReadAxialTheta(const JsonNode& vision, double fallback) {
  const JsonNode rope = vision["rope_parameters"];
  // Older configs call the same rotation "default".
  ASSIGN_OR_RETURN(const std::string type, rope["rope_type"].GetOr<std::string>("axial"));
  if (type != "axial" && type != "default") {
    return rope["rope_type"].Error("is \"", type, "\"; only axial is supported");
  }
  return ReadScale(rope["rope_theta"].present() ? rope["rope_theta"] : vision["rope_theta"],
                   fallback);
}

absl::StatusOr<int32_t> ReadTokenId(const JsonNode& node, int fallback, const ModelSpec& decoder) {
  ASSIGN_OR_RETURN(const int id, node.GetOr(fallback));
  if (id >= 0 && id < decoder.vocabulary_size) return id;
  return node.Error("must be from 0 to ", decoder.vocabulary_size - 1, ", but is ", id);
}

}  // namespace nibble
