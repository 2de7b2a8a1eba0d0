#pragma once

#include <memory>
#include <vector>

#include "backend/runtime/loader.h"
#include "kernels/cuda/fused.h"

namespace nibble {

using ProjectionStack = std::vector<const ProjectionSpec*>;

// Projections of one input, loaded as one matrix and one bias.
class StackedProjection {
 public:
  // False if their formats differ.
  static absl::StatusOr<bool> CanLoad(const ProjectionStack& parts, const Loader& loader);
  static absl::StatusOr<StackedProjection> Load(const ProjectionStack& parts, cuda::RowOrder order,
                                                Loader& loader);

  absl::StatusOr<LinearSpec> SpecFor(int tokens, FloatType output = FloatType::kBf16) const {
    return LinearSpec::Create({tokens, matrix_->shape(), bias_.size() > 0, output});
  }
  cuda::Projection buffers() const { return {matrix_.get(), bias_.span()}; }

 private:
  std::unique_ptr<Matrix> matrix_;
  Array<float> bias_;
};

}  // namespace nibble
