#pragma once

#include <memory>
#include <vector>

#include "backend/runtime/blocks/block.h"
#include "kernels/cuda/fused/fused.h"

namespace nibble {

using ProjectionStack = std::vector<const ProjectionSpec*>;

// Projections of one input, loaded as one matrix and one bias.
class StackedProjection {
 public:
  // Returns false unless they cuda::CanStack, or if they have adapters and their rows do not fill
  // whole tiles.
  static absl::StatusOr<bool> CanLoad(const ProjectionStack& parts, cuda::RowOrder order,
                                      const Loader& loader);
  static absl::StatusOr<StackedProjection> Load(const ProjectionStack& parts, cuda::RowOrder order,
                                                Loader& loader,
                                                const cuda::Handover& handover = {});

  absl::StatusOr<LinearSpec> SpecFor(int tokens, FloatType output = FloatType::kBf16) const {
    return LinearSpec::Create({tokens, matrix_->shape(), bias_.size() > 0, output});
  }
  const Matrix& matrix() const { return *matrix_; }
  // `terms` is scratch, with room for the output. Only a pass with adapters needs it.
  cuda::ProjectionOperands buffers(const Pass& pass, const Array<Bf16>& terms) const;

 private:
  std::unique_ptr<Matrix> matrix_;
  Array<float> bias_;
  cuda::RowOrder order_;
  LowRanks low_ranks_;
};

}  // namespace nibble
