#include "kernels/cuda/arch/probe.h"
#include "kernels/cuda/arch/sm90.cuh"

namespace nibble::cuda {
namespace {

__device__ bool has_wgmma = NIBBLE_HAS_WGMMA;

}  // namespace

bool KernelsHaveWgmma() {
  bool value = false;
  return cudaMemcpyFromSymbol(&value, has_wgmma, sizeof(value)) == cudaSuccess && value;
}

}  // namespace nibble::cuda
