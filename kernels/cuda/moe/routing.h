// An MoE router's top-k and the sort by expert in one launch.
#pragma once

#include "kernels/cuda/launch/queue.h"
#include "kernels/spec/experts.h"

namespace nibble::cuda {

inline bool CanRouteAndSort(const RouterParams& params) {
  return params.routes.tokens <= 32 && params.routes.experts <= 256;
}
cudaError_t LaunchRouteAndSort(const Queue& queue, const RouterParams&, const RouterBuffers&,
                               const ExpertSortBuffers&);

}  // namespace nibble::cuda
