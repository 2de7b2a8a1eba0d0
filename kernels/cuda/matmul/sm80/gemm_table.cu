// The products of NF4, FP4 and MXFP4 weights.
#include "kernels/cuda/matmul/sm80/gemm_kernel.cuh"

namespace nibble::cuda {

NIBBLE_COMPILE_GEMM(Rule::kTable, 4, 1);
NIBBLE_COMPILE_GEMM(Rule::kTable, 4, 2);
NIBBLE_COMPILE_GEMM(Rule::kTable, 4, 4);

}  // namespace nibble::cuda
