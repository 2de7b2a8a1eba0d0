// The kernels of a mixture that read no weights.
#pragma once

#include "kernels/cuda/gemm.h"
#include "kernels/spec/experts.h"

namespace nibble::cuda {

cudaError_t Enqueue(const Queue& queue, const RouterParams&, const RouterBuffers&);
cudaError_t Enqueue(const Queue& queue, const RoutePatternParams&, const RoutePatternBuffers&);
cudaError_t Enqueue(const Queue& queue, const ExpertSortParams&, const ExpertSortBuffers&);

// ExpertCombine, ending in a product's epilogue so that its bits are those of a kReduced product.
// With no `places`, the parts are in the order of the assignments.
cudaError_t LaunchCombine(const Queue& queue, const ExpertCombineParams& params, const float* parts,
                          const int32_t* places, const float* routing, const Epilogue& epilogue);

}  // namespace nibble::cuda
