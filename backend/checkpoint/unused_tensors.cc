#include "backend/checkpoint/unused_tensors.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "backend/checkpoint/tensor_checks.h"

namespace nibble {
namespace {

constexpr const char* kTowerParts[] = {"vision_", "visual.", "embed_vision"};
constexpr const char* kOtherParts[] = {
    "audio_",  "embed_audio", "multi_modal_projector", "mtp.",
    "v_head.",  // The value head that TRL adds for PPO.
};

// The ends of the names of buffers that hold nothing which the forward pass needs.
constexpr const char* kHarmlessBuffers[] = {
    // Old versions of transformers saved these, and now compute them from the config.
    "inv_freq", ".cos_cached", ".sin_cached", ".position_ids",
    // These serve a quantized KV cache. ReadCacheScales reads those that an FP8 one needs.
    ".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale", ".k_zero_point",
    ".v_zero_point", ".q_zero_point", ".k_proj.k_bias", ".v_proj.v_bias",
    // These serve quantized activations, and ours are bf16 or scaled as they come.
    ".input_scale", ".input_global_scale", ".input_zero_point", ".output_scale",
    ".output_zero_point", ".activation_scale", "_proj_activation_scale",
    // compressed-tensors repeats a matrix's shape, and Transformer Engine keeps training state.
    ".weight_shape", "._extra_state"};

// AutoGPTQ gave every quantized projection a bias, of zeros where the model has none.
bool IsPlaceholderBias(const Tensor& tensor, const TensorTable& tensors) {
  absl::string_view module = tensor.name;
  return absl::ConsumeSuffix(&module, ".bias") &&
         tensors.Find(absl::StrCat(module, ".qweight")) != nullptr && IsAllZero(tensor);
}

}  // namespace

bool IsOfTower(const Tensor& tensor) {
  const std::string inner = InnerName(tensor.name);
  return std::ranges::any_of(kTowerParts,
                             [&](const char* part) { return inner.starts_with(part); });
}

bool IsHarmless(const Tensor& tensor, const TensorTable& tensors) {
  const auto ends = [&](const char* end) { return tensor.name.ends_with(end); };
  return std::ranges::any_of(kHarmlessBuffers, ends) || IsPlaceholderBias(tensor, tensors);
}

IdleModules::IdleModules(const ModelSpec& model)
    : prefixes_(std::begin(kOtherParts), std::end(kOtherParts)) {
  for (const LayerSpec& layer : model.layers) {
    if (!layer.has_attention() || !layer.attention().cache_layer) continue;
    const std::string query = InnerName(layer.attention().query.weight.name);
    for (const char* module : {"k_proj.", "v_proj.", "k_norm.", "v_norm."}) {
      prefixes_.push_back(query.substr(0, query.rfind("q_proj")) + module);
    }
  }
}

bool IdleModules::Hold(const Tensor& tensor) const {
  const std::string inner = InnerName(tensor.name);
  return IsOfTower(tensor) || std::ranges::any_of(prefixes_, [&](const std::string& prefix) {
           return inner.starts_with(prefix);
         });
}

absl::Status CheckUnusedTensors(std::span<const Tensor* const> unused, const TensorTable& tensors,
                                const TensorNames& names, const ModelSpec& model) {
  const IdleModules idle(model);
  std::vector<const Tensor*> refused;
  for (const Tensor* tensor : unused) {
    if (IsHarmless(*tensor, tensors) || idle.Hold(*tensor) || names.IsBesideDecoder(tensor->name)) {
      continue;
    }
    refused.push_back(tensor);
  }
  if (refused.empty()) return absl::OkStatus();
  return refused.front()->Error(
      "has no place in the model that config.json describes",
      refused.size() > 1 ? absl::StrCat(", and nor have ", refused.size() - 1, " more") : "",
      "; check that its model_type, num_hidden_layers and biases belong to these weights");
}

}  // namespace nibble
