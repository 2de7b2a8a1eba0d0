// Where a drafter's tensors come from: safetensors files, or a random generator.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "backend/checkpoint/quantization_config.h"
#include "backend/checkpoint/safetensors.h"
#include "backend/checkpoint/weights.h"
#include "backend/model/drafters/drafter_spec.h"

namespace nibble {

// It gives the matrices as they are stored, without --quantize.
class DrafterWeights : public Weights {
 public:
  // Whether it has an embedding, and a head, of its own.
  virtual bool has_embedding() const = 0;
  virtual bool has_head() const = 0;

  // Each is below the target's vocabulary size.
  virtual absl::StatusOr<std::vector<int32_t>> Tokens(const TokenTableSpec& spec) const = 0;
  virtual absl::StatusOr<std::vector<float>> Base(const ConvolutionSpec& spec) const = 0;

  bool head_is_embedding() const final { return false; }
};

// Matches safetensors files with `drafter`, as OpenStoredWeights does with a model. It is NOT_FOUND
// only if the files are a whole model's, and have no MTP layer. `place` names them in that error.
absl::StatusOr<std::unique_ptr<DrafterWeights>> OpenStoredDrafter(TensorTable tensors,
                                                                  const Conventions& conventions,
                                                                  const DrafterSpec& drafter,
                                                                  const std::string& place);

std::unique_ptr<DrafterWeights> RandomDrafterWeights(const DrafterSpec& drafter);

}  // namespace nibble
