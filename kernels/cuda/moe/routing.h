// The kernels of a mixture that read no weights.
#pragma once

#include "kernels/cuda/matmul/gemm.h"
#include "kernels/spec/experts.h"

namespace nibble::cuda {

inline bool CanRouteAndSort(const RouterParams& params) {
  return params.routes.tokens <= 32 && params.routes.experts <= 256 && !params.scaled;
}
cudaError_t LaunchRouteAndSort(const Queue& queue, const RouterParams&, const RouterBuffers&,
                               const ExpertSortBuffers&);

struct ExpertParts {
  Epilogue::Kind kind;  // kF32, or kBf16 in whole tiles.
  const void* data;
  const int32_t* places;  // Null if the parts are in the order of the assignments.
};

// ExpertCombine, ending in a product's epilogue so that its bits are those of a kReduced product.
cudaError_t LaunchCombine(const Queue& queue, const ExpertCombineParams& params,
                          const ExpertParts& parts, const float* routing, const Epilogue& epilogue);

}  // namespace nibble::cuda
