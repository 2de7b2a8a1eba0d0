// Decides which stored tensors a model may leave unread.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "backend/checkpoint/safetensors.h"
#include "backend/checkpoint/tensor_names.h"
#include "backend/model/model_spec.h"

namespace nibble {

// Whether the tensor belongs to a vision tower, or to its projection into the decoder.
bool IsOfTower(const Tensor& tensor);
// Whether the tensor is one that producers save, but that changes no output.
bool IsHarmless(const Tensor& tensor, const TensorTable& tensors);

// The modules that a checkpoint or an adapter may hold, but that generating text never runs: vision
// and audio towers, multi-token prediction (MTP) layers, and the key and value modules of layers
// that share another layer's KV cache.
class IdleModules {
 public:
  explicit IdleModules(const ModelSpec& model);

  bool Hold(const Tensor& tensor) const;

 private:
  std::vector<std::string> prefixes_;  // Of InnerName.
};

// Fails, and names a tensor, unless all of `unused` are known not to affect the model's output. A
// decoder tensor without a place means that config.json describes another model than the weights.
absl::Status CheckUnusedTensors(std::span<const Tensor* const> unused, const TensorTable& tensors,
                                const TensorNames& names, const ModelSpec& model);

}  // namespace nibble
