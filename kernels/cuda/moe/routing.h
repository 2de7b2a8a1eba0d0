// An MoE router's top-k, alone and in one launch with the sort by expert.
#pragma once

#include "kernels/cuda/launch/queue.h"
#include "kernels/cuda/matmul/routes.h"

namespace nibble::cuda {

cudaError_t LaunchRouter(const Queue& queue, const Router&, const RouterBuffers&);

inline bool CanRouteAndSort(const RouterParams& params) {
  return params.routes.tokens <= 32 && params.routes.experts <= 256;
}
cudaError_t LaunchRouteAndSort(const Queue& queue, const Router&, const RouterBuffers&,
                               const ExpertSortBuffers&);

}  // namespace nibble::cuda
