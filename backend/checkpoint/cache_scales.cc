#include "backend/checkpoint/cache_scales.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "backend/checkpoint/tensor_checks.h"
#include "kernels/spec/stored.h"

namespace nibble {
namespace {

constexpr char kAdvice[] = "; use another checkpoint of the model, or --kv-cache-type bf16";

// The names within an attention module, of compressed-tensors, of ModelOpt and of older files.
constexpr const char* kKeyNames[] = {"k_scale", "k_proj.k_scale", "kv_scale"};
constexpr const char* kValueNames[] = {"v_scale", "v_proj.v_scale", "kv_scale"};
constexpr const char* kOffsetNames[] = {"k_zero_point", "v_zero_point", "k_proj.k_bias",
                                        "v_proj.v_bias"};

// Returns a scale for each head, from a tensor that has as many, or one for all.
absl::StatusOr<std::vector<float>> ReadHeads(const Tensor& tensor, int heads) {
  const absl::StatusOr<FloatType> type = FloatTypeOf(tensor);
  const size_t count = type.ok() ? tensor.bytes.size() / BytesOf(*type) : 0;
  if (count != 1 && count != heads) {
    return tensor.Error("is ", tensor.Describe(),
                        ", but must be one float, or one for each of the ", heads, " KV heads",
                        kAdvice);
  }
  std::vector<float> scales(heads);
  for (int head = 0; head < heads; ++head) {
    const float scale = FloatAt(tensor.bytes.data(), *type, count == 1 ? 0 : head);
    // Kernels multiply by the scale, by its inverse and by powers of two, all in fp32.
    if (std::isnan(scale) || scale < 1e-20f || scale > 1e20f) {
      return tensor.Error("holds ", scale, ", but a scale must be from 1e-20 to 1e20", kAdvice);
    }
    scales[head] = scale;
  }
  return scales;
}

// Returns nothing if no tensor has one of the names.
absl::StatusOr<std::vector<float>> ReadAny(const TensorTable& tensors, const std::string& module,
                                           std::span<const char* const> names, int heads) {
  std::vector<float> scales;
  const Tensor* earlier = nullptr;
  for (const char* name : names) {
    const Tensor* tensor = tensors.Find(module + name);
    if (tensor == nullptr) continue;
    ASSIGN_OR_RETURN(std::vector<float> stored, ReadHeads(*tensor, heads));
    if (earlier != nullptr && stored != scales) {
      return tensor->Error("differs from ", earlier->name, ", which means the same", kAdvice);
    }
    earlier = tensor;
    scales = std::move(stored);
  }
  return scales;
}

}  // namespace

absl::StatusOr<std::vector<float>> ReadCacheScales(const TensorTable& tensors,
                                                   const TensorNames& names,
                                                   const AttentionLayerSpec& layer) {
  const std::string query = names.Stored(layer.query.weight.name);
  const std::string module = query.substr(0, query.rfind("q_proj"));
  // Scales that go with an offset would clip the elements, from which we subtract none.
  const bool has_offsets = std::ranges::any_of(kOffsetNames, [&](const char* name) {
    const Tensor* offsets = tensors.Find(module + name);
    return offsets != nullptr && !IsAllZero(*offsets);
  });
  if (has_offsets) return std::vector<float>();

  ASSIGN_OR_RETURN(std::vector<float> scales, ReadAny(tensors, module, kKeyNames, layer.kv_heads));
  ASSIGN_OR_RETURN(const std::vector<float> values,
                   ReadAny(tensors, module, kValueNames, layer.kv_heads));
  if (scales.empty() && values.empty()) return scales;
  scales.resize(size_t{2} * layer.kv_heads, 1);
  std::ranges::copy(values, scales.begin() + layer.kv_heads);
  return scales;
}

}  // namespace nibble
