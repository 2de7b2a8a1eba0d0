#pragma once

#include <utility>
#include <vector>

#include "backend/runtime/blocks/model.h"
#include "backend/runtime/cache/kv_cache.h"
#include "backend/runtime/step/workspace.h"
#include "backend/runtime/tower/tower.h"

namespace nibble {

// The order of a step's kernels from the embedding to the logits. It reads the step's inputs from
// Workspace::inputs on the device, so its launches depend on the StepShape alone and can be
// captured in a CUDA graph. It refers to the arguments of its constructor.
//
// The head makes logits in slices of Limits::head_rows outputs. Samples come first among the
// outputs, so the first slice has them all; later slices have only scored prompt tokens.
class ForwardPass {
 public:
  // `tower` may be null.
  ForwardPass(Device& device, const Model& model, const Tower* tower, const Workspace& workspace,
              const KvCache& cache, const Limits& limits, DrafterNeeds needs)
      : device_(device),
        model_(model),
        tower_(tower),
        workspace_(workspace),
        cache_(cache),
        limits_(limits),
        needs_(std::move(needs)) {}

  // The result is valid until the next call of any method.
  Pass PassOf(const StepShape& shape);

  // Runs the blocks, and the head on the first slice.
  absl::Status Run(const StepShape& shape);
  // Runs the head on the slice that begins at output `first`, which replaces the slice before.
  absl::Status RunHead(const StepShape& shape, int first);

 private:
  // Runs a block, and copies the residual stream to each of the drafter's taps that follows it.
  absl::Status RunBlock(size_t index, const Pass& pass) const;
  PassImages ImagesOf(const StepInputs& inputs) const;
  bool DrafterReadsLastBlock() const;
  // Usually only the head reads the last block's result, so that block can often leave out the
  // tokens whose logits nobody wants.
  bool CanGatherBeforeLastBlock(const StepShape& shape) const;
  absl::Status RunLastBlockGathered(const StepShape& shape, const Pass& whole);

  Device& device_;
  const Model& model_;
  const Tower* const tower_;
  const Workspace& workspace_;
  const KvCache& cache_;
  const Limits& limits_;
  const DrafterNeeds needs_;
  std::vector<LayerCache> layer_caches_;  // Those of the last Pass.
};

}  // namespace nibble
