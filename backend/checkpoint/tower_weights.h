#pragma once

#include <memory>
#include <vector>

#include "backend/model/towers/tower_spec.h"
#include "kernels/spec/weights.h"

namespace nibble {

// Where a vision tower's tensors come from. The methods are as in Weights, but --quantize never
// applies.
class TowerWeights {
 public:
  virtual ~TowerWeights() = default;

  virtual absl::StatusOr<MatrixSource> Matrix(const MatrixSpec& spec) const = 0;
  // In the order of the spec's shape.
  virtual absl::StatusOr<std::vector<float>> Floats(const TensorSpec& spec) const = 0;
  virtual void Release(const MatrixSource& source) const = 0;
  virtual absl::Status CheckUnchanged() const = 0;
};

// Weights for benchmarks, the same in every run.
std::unique_ptr<TowerWeights> RandomTowerWeights();

// A checkpoint's tower, whose tensors' names, types and shapes have been checked.
struct TowerSource {
  TowerSpec spec;
  std::unique_ptr<TowerWeights> weights;
};

}  // namespace nibble
