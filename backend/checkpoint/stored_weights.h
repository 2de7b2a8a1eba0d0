#pragma once

#include <memory>

#include "backend/checkpoint/quantization_config.h"
#include "backend/checkpoint/safetensors.h"
#include "backend/checkpoint/weights.h"

namespace nibble {

// Matches safetensors files with `model`. It fails on a tensor that is missing or faulty, and on a
// decoder tensor that `model` has no place for.
absl::StatusOr<std::unique_ptr<Weights>> OpenStoredWeights(TensorTable tensors,
                                                           const Conventions& conventions,
                                                           const ModelSpec& model,
                                                           MatrixSource::Quantize quantize);

}  // namespace nibble
