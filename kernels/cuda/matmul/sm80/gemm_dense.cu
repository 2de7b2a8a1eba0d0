// The products of 16-bit weights.
#include "kernels/cuda/matmul/sm80/gemm_kernel.cuh"

namespace nibble::cuda {

NIBBLE_COMPILE_GEMM(Rule::kDense, 16, 0);

}  // namespace nibble::cuda
