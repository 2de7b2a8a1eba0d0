// The wgmma products of affine weights of the other widths.
#include "kernels/cuda/matmul/sm90/qmm_kernel.cuh"

namespace nibble::cuda {

NIBBLE_COMPILE_QMM(Rule::kAffine, 2, 2, false);
NIBBLE_COMPILE_QMM(Rule::kAffine, 3, 2, false);
NIBBLE_COMPILE_QMM(Rule::kAffine, 5, 2, false);
NIBBLE_COMPILE_QMM(Rule::kAffine, 6, 2, false);
NIBBLE_COMPILE_QMM(Rule::kAffine, 8, 2, false);

}  // namespace nibble::cuda
