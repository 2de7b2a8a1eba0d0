// The wgmma products of 16-bit weights.
#include "kernels/cuda/matmul/sm90/qmm_kernel.cuh"

namespace nibble::cuda {

NIBBLE_COMPILE_QMM(Rule::kDense, 16, 0);

}  // namespace nibble::cuda
