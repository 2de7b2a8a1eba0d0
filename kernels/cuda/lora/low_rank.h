// The LoRA adapters' terms of one product, whose matrix may be stacked from several parts.
#pragma once

#include "kernels/cuda/launch/queue.h"
#include "kernels/cuda/weights/packing.h"
#include "kernels/spec/adapters.h"

namespace nibble::cuda {

struct LowRankProduct {
  LowRankParams params;  // Its rows are those of all parts.
  // Its `factors` are [adapters][parts], and its workspace has room for every part.
  LowRankBuffers buffers;
  int parts = 1;
  int part_rows[kMaxParts];  // These are multiples of 8, unless there is one part and it adds.
  RowOrder order;
  // Whether the term is added to y. Otherwise y becomes the term alone, which is zero for a token
  // without one.
  bool adds = false;
  // If set, this flag in global memory tells the main product that x may be read. It is off before
  // that product starts, and goes on once the kernel that wrote x has ended. The product must see
  // it on before it lets its own successor start, which may turn it off again.
  unsigned* x_readable_signal = nullptr;
};

cudaError_t LaunchLowRank(const Queue& queue, const LowRankProduct& product);

}  // namespace nibble::cuda
