#pragma once

#include "kernels/cuda/matmul/gemm.h"

namespace nibble::cuda {

struct CombineRoutes {
  int top_k;
  const int32_t* places;  // It is null if the parts are in the order of the assignments.
  const float* weights;
  bool readable_early;  // This means what it does in ExpertRoutes.
};

// Launches ExpertCombine. It ends in a product's epilogue, so its bits are those of a kReduced
// product. `Part` is float, or Bf16 if the columns are a multiple of 16.
template <class Part>
cudaError_t LaunchCombine(const Queue& queue, const ExpertCombineParams& params, const Part* parts,
                          const CombineRoutes& routes, const Epilogue& epilogue);

}  // namespace nibble::cuda
