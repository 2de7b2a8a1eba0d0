#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "backend/runtime/step/step_inputs.h"
#include "kernels/spec/device.h"

namespace nibble {

// The batch sizes that decode-only steps are padded to, ascending. The last is `slots`.
std::vector<int> DecodeBuckets(int slots);

// The CUDA graphs of decode-only steps: one for each bucket and width, and a second for steps with
// adapters, so that other steps spend nothing on them. Positions, page tables and sampling settings
// live in device memory, so one graph serves every context length.
class DecodeGraphs {
 public:
  // A step that verifies is two graphs, so that its drafts can be fetched for masks while its
  // layers run. In any other step `begin` is null, and `rest` has those launches too.
  struct Graph {
    StepShape shape;  // With its padding.
    std::unique_ptr<Recording> begin, rest;
  };
  using Launches = std::function<absl::Status(const StepShape&)>;

  // Captures the launches at every shape. What they refer to must outlive the result.
  static absl::StatusOr<DecodeGraphs> Capture(Device& device, const Capacity& capacity,
                                              const Launches& begin, const Launches& rest);

  // The smallest graph that has room for a step, or null if none can run it.
  const Graph* Find(const StepShape& shape) const;

 private:
  std::vector<Graph> graphs_;  // By ascending width, and then rows.
};

}  // namespace nibble
