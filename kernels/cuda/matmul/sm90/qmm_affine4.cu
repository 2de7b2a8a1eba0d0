// The wgmma products of 4-bit affine weights.
#include "kernels/cuda/matmul/sm90/qmm_kernel.cuh"

namespace nibble::cuda {

NIBBLE_COMPILE_QMM(Rule::kAffine, 4, 1);
NIBBLE_COMPILE_QMM(Rule::kAffine, 4, 2);

}  // namespace nibble::cuda
