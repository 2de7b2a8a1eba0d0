// The operations that take an MoE layer from its routes to its result, as a value. A device's plain
// kernels can run them one by one, and a fused layer can run them with more work folded in.
#pragma once

#include <variant>

#include "kernels/spec/operations.h"

namespace nibble {

struct SelectedOperations {
  Operation<SelectedGateUpParams> gate_up;
  Operation<SelectedReduceParams> down;
};

// These follow an ExpertSort.
struct GroupedOperations {
  Operation<GroupedLinearParams> gate_up, down;
  Operation<ExpertCombineParams> combine;
};

using MixtureOperations = std::variant<SelectedOperations, GroupedOperations>;

// Calls `run` on each operation in order, until one fails.
template <class Run>
absl::Status ForEachOperation(const MixtureOperations& operations, Run run) {
  if (const auto* selected = std::get_if<SelectedOperations>(&operations)) {
    RETURN_IF_ERROR(run(selected->gate_up));
    return run(selected->down);
  }
  const auto& grouped = std::get<GroupedOperations>(operations);
  RETURN_IF_ERROR(run(grouped.gate_up));
  RETURN_IF_ERROR(run(grouped.down));
  return run(grouped.combine);
}

}  // namespace nibble
