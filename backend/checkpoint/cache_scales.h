// Reads the scales that a checkpoint has for an FP8 cache.
#pragma once

#include <vector>

#include "backend/checkpoint/safetensors.h"
#include "backend/checkpoint/tensor_names.h"
#include "backend/model/model_spec.h"

namespace nibble {

// As Weights::CacheScales.
absl::StatusOr<std::vector<float>> ReadCacheScales(const TensorTable& tensors,
                                                   const TensorNames& names,
                                                   const AttentionLayerSpec& layer);

}  // namespace nibble
