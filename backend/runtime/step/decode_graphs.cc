#include "backend/runtime/step/decode_graphs.h"

#include <algorithm>

namespace nibble {

std::vector<int> DecodeBuckets(int slots) {
  std::vector<int> buckets;
  for (int rows = 1; rows < slots; rows += rows < 8 ? rows : rows < 32 ? 8 : rows < 64 ? 16 : 32) {
    buckets.push_back(rows);
  }
  buckets.push_back(slots);
  return buckets;
}

absl::StatusOr<DecodeGraphs> DecodeGraphs::Capture(Device& device, int slots, int adapters,
                                                   const Launches& launches) {
  DecodeGraphs captured;
  const auto capture = [&](const StepShape& shape) -> absl::Status {
    ASSIGN_OR_RETURN(auto recording, device.Record([launches, shape] { return launches(shape); }));
    captured.graphs_.push_back({shape, std::move(recording)});
    return absl::OkStatus();
  };
  for (const int rows : DecodeBuckets(slots)) {
    RETURN_IF_ERROR(capture(StepShape::DecodeOnly(rows)));
    if (adapters > 0) RETURN_IF_ERROR(capture(StepShape::DecodeOnly(rows).WithAdapters(adapters)));
  }
  return captured;
}

const DecodeGraphs::Graph* DecodeGraphs::Find(const StepShape& shape) const {
  if (!shape.decode_only) return nullptr;
  const auto found = std::ranges::find_if(graphs_, [&](const Graph& graph) {
    return graph.shape.rows >= shape.rows &&
           (graph.shape.adapter_groups > 0) == (shape.adapter_groups > 0);
  });
  return found == graphs_.end() ? nullptr : &*found;
}

}  // namespace nibble
