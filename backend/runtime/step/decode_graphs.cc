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

absl::StatusOr<DecodeGraphs> DecodeGraphs::Capture(Device& device, const Capacity& capacity,
                                                   const Launches& begin, const Launches& rest) {
  DecodeGraphs captured;
  const auto capture = [&](const StepShape& shape) -> absl::Status {
    Graph& graph = captured.graphs_.emplace_back(Graph{shape});
    if (shape.width > 1) {
      ASSIGN_OR_RETURN(graph.begin, device.Record([begin, shape] { return begin(shape); }));
    }
    ASSIGN_OR_RETURN(graph.rest, device.Record([begin, rest, shape] {
      if (shape.width == 1) RETURN_IF_ERROR(begin(shape));
      return rest(shape);
    }));
    return absl::OkStatus();
  };
  const auto capture_width = [&](int width, int most_rows) -> absl::Status {
    if (most_rows == 0) return absl::OkStatus();
    for (const int rows : DecodeBuckets(most_rows)) {
      const StepShape shape = StepShape::DecodeOnly(rows, width);
      RETURN_IF_ERROR(capture(shape));
      if (capacity.adapters > 0) RETURN_IF_ERROR(capture(shape.WithAdapters(capacity.adapters)));
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(capture_width(1, capacity.slots));
  for (const int drafts : capacity.draft_counts) {
    RETURN_IF_ERROR(capture_width(
        1 + drafts, std::min(capacity.slots, capacity.draft_positions / (1 + drafts))));
  }
  return captured;
}

const DecodeGraphs::Graph* DecodeGraphs::Find(const StepShape& shape) const {
  if (!shape.decode_only) return nullptr;
  const auto found = std::ranges::find_if(graphs_, [&](const Graph& graph) {
    return graph.shape.rows >= shape.rows && graph.shape.width >= shape.width &&
           (graph.shape.adapter_groups > 0) == (shape.adapter_groups > 0);
  });
  return found == graphs_.end() ? nullptr : &*found;
}

}  // namespace nibble
