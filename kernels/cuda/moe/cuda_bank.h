#pragma once

#include <vector>

#include "kernels/cuda/weights/tiles.h"
#include "kernels/spec/device.h"

namespace nibble::cuda {

// The experts of a bank that have one format, one after another in memory.
struct ExpertSet {
  TiledMatrix tiles;  // This is the first expert's matrix.
  Array<std::byte> memory;
  Array<int32_t> indices;  // This is ExpertRoutes::indices, or empty if the set has every expert.
  Array<float> biases;     // As Epilogue::bias, or empty.
};

// The Bank that a CudaDevice loads. A product with it takes one launch for each set.
class CudaBank : public Bank {
 public:
  explicit CudaBank(const BankShape& shape) : Bank(shape) {}

  size_t bytes() const override {
    size_t total = orders.span().size_bytes() + up_orders.span().size_bytes();
    for (const auto* list : {&sets, &up_sets}) {
      for (const ExpertSet& set : *list)
        total += set.memory.size() + set.biases.span().size_bytes();
    }
    return total;
  }

  // If every expert's gate and up can be stacked, they are one matrix in kPairedParts order.
  // Otherwise `sets` has the gates, and `up_sets` the ups.
  std::vector<ExpertSet> sets, up_sets;
  // Each of these is [experts][columns] if any of its experts has a ColumnOrder, and otherwise
  // empty.
  Array<int32_t> orders, up_orders;
};

}  // namespace nibble::cuda
