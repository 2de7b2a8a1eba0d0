#pragma once

#include <memory>

#include "backend/checkpoint/drafter_weights.h"
#include "backend/checkpoint/gguf/files.h"
#include "backend/checkpoint/weights.h"

namespace nibble::gguf {

// These two are as Checkpoint's OpenWeights and OpenDrafterWeights. Their results undo what the
// converter changed, and so give transformers' tensors.
absl::StatusOr<std::unique_ptr<Weights>> OpenWeights(Files files, const ModelSpec& model,
                                                     MatrixSource::Quantize quantize,
                                                     bool headers_only);
absl::StatusOr<std::unique_ptr<DrafterWeights>> OpenMtp(Files files, const DrafterSpec& drafter);

}  // namespace nibble::gguf
