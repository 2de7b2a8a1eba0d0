// Adapters' terms of one product, or of several that are stacked.
#pragma once

#include "kernels/cuda/matmul/gemm.h"
#include "kernels/cuda/weights/packing.h"
#include "kernels/spec/adapters.h"

namespace nibble::cuda {

struct LowRankProduct {
  LowRankParams params;  // Its rows are those of all parts.
  // With `factors` as [adapters][parts], and a workspace for each part.
  LowRankBuffers buffers;
  int parts = 1;
  int part_rows[kMaxParts];  // Multiples of 8, unless there is one part and it adds.
  RowOrder order;
  // If false, y becomes the term alone, and zero for each token of a group that has none.
  bool adds = false;
  // A signal, or null. It is off before the next kernel starts, and on once the last one has ended.
  // The next kernel must see it on before it lets another start.
  unsigned* x_readable_signal = nullptr;
};

cudaError_t LaunchLowRank(const Queue& queue, const LowRankProduct& product);

}  // namespace nibble::cuda
