// The products of 4-bit affine weights.
#include "kernels/cuda/matmul/sm80/gemm_kernel.cuh"

namespace nibble::cuda {

NIBBLE_COMPILE_GEMM(Rule::kAffine, 4, 1);
NIBBLE_COMPILE_GEMM(Rule::kAffine, 4, 2);

}  // namespace nibble::cuda
