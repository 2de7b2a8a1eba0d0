// The products of a mixture of experts: what Device and the fused mixture both run.
#pragma once

#include <vector>

#include "kernels/cuda/device/cuda_device.h"

namespace nibble::cuda {

// The experts of a bank that have one format, one after another in memory.
struct ExpertSet {
  TiledMatrix tiles;  // Of the first.
  Array<std::byte> memory;
  Array<int32_t> indices;  // As ExpertRoutes::indices. Empty if the set has every expert.
};

class CudaBank : public Bank {
 public:
  explicit CudaBank(const BankShape& shape) : Bank(shape) {}
  size_t bytes() const override;

  // Gate and up are one matrix, in kPairedParts order, if they can be in every expert. Otherwise
  // `sets` has the gates, and `up_sets` the rest.
  std::vector<ExpertSet> sets, up_sets;
  // [experts][columns] for each of the two, if any of its experts has a ColumnOrder.
  Array<int32_t> orders, up_orders;
};

// A mixture on a few tokens in two launches, from the router's scores to `fusion.output`.
struct FewTokenMixture {
  RouterParams router;
  Activation activation;
  const Bank *gate_up, *down;

  bool CanRun(const GpuLimits& limits) const;
  absl::Status Enqueue(const Queue& queue, const float* scores, int32_t* selected, const Bf16* x,
                       Bf16* gated, const ExpertFusion& fusion) const;
};

absl::Status Enqueue(const Queue& queue, const SelectedGateUpParams&, const SelectedGateUpBuffers&,
                     const ExpertFusion& fusion);
absl::Status Enqueue(const Queue& queue, const SelectedReduceParams&, const SelectedReduceBuffers&,
                     const ExpertFusion& fusion);
absl::Status Enqueue(const Queue& queue, const GroupedLinearParams&, const GroupedLinearBuffers&,
                     const ExpertFusion& fusion);

}  // namespace nibble::cuda
