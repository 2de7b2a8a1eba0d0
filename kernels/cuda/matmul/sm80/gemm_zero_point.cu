// The products of weights with zero points.
#include "kernels/cuda/matmul/sm80/gemm_kernel.cuh"

namespace nibble::cuda {

NIBBLE_COMPILE_GEMM(Rule::kZeroPoint, 4, 1);
NIBBLE_COMPILE_GEMM(Rule::kZeroPoint, 4, 2);
NIBBLE_COMPILE_GEMM(Rule::kZeroPoint, 8, 2, false);

}  // namespace nibble::cuda
