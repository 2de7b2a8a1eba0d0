#pragma once

#include <memory>

#include "backend/checkpoint/quantization_config.h"
#include "backend/checkpoint/safetensors.h"
#include "backend/checkpoint/tower_weights.h"

namespace nibble {

// Matches safetensors files with `tower`. It fails on a tensor that is missing or faulty, and on
// one of the tower's that the spec has no place for.
absl::StatusOr<std::unique_ptr<TowerWeights>> OpenStoredTower(TensorTable tensors,
                                                              const Conventions& conventions,
                                                              const TowerSpec& tower);

}  // namespace nibble
