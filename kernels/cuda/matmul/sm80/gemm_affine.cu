// The products of affine weights of the other widths.
#include "kernels/cuda/matmul/sm80/gemm_kernel.cuh"

namespace nibble::cuda {

NIBBLE_COMPILE_GEMM(Rule::kAffine, 2, 2, false);
NIBBLE_COMPILE_GEMM(Rule::kAffine, 3, 2, false);
NIBBLE_COMPILE_GEMM(Rule::kAffine, 5, 2, false);
NIBBLE_COMPILE_GEMM(Rule::kAffine, 6, 2, false);
NIBBLE_COMPILE_GEMM(Rule::kAffine, 8, 2, false);

}  // namespace nibble::cuda
