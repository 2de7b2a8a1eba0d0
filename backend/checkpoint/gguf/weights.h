#pragma once

#include <memory>

#include "backend/checkpoint/drafter_weights.h"
#include "backend/checkpoint/gguf/files.h"
#include "backend/checkpoint/gguf/placement.h"
#include "backend/checkpoint/weights.h"

namespace nibble::gguf {

// Returns `rows` rows of a tensor, from `first` on, counted over all its experts.
absl::StatusOr<MatrixSource> Rows(const Tensor& tensor, int64_t first, int rows,
                                  const Placement& placement);

// These two are as Checkpoint's OpenWeights and OpenDrafterWeights. Their results undo what the
// converter changed, and so give transformers' tensors.
absl::StatusOr<std::unique_ptr<Weights>> OpenWeights(Files files, const ModelSpec& model,
                                                     MatrixSource::Quantize quantize,
                                                     bool headers_only);
absl::StatusOr<std::unique_ptr<DrafterWeights>> OpenMtp(Files files, const DrafterSpec& drafter);

}  // namespace nibble::gguf
