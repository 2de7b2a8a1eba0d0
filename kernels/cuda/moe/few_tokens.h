#pragma once

#include "kernels/cuda/moe/experts.h"

namespace nibble::cuda {

// An MoE layer for a few tokens, in two launches of the GEMV, from the router's scores to
// `fusion.output`. Both launches find the top-k for themselves.
struct FewTokenMixture {
  Router router;
  Activation activation;
  const Bank *gate_up, *down;
  const float* scales = nullptr;  // As RouterBuffers::scales.

  bool CanRun(const GpuLimits& limits) const;
  // This also writes the picks to `selected`, and the gate/up results to `gated`.
  absl::Status Enqueue(const Queue& queue, const float* scores, int32_t* selected, const Bf16* x,
                       Bf16* gated, const ExpertFusion& fusion) const;
};

}  // namespace nibble::cuda
