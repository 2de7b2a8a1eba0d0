#pragma once

#include <cstdint>

namespace nibble::cuda {

// Returns the shared-memory address, in a form that ptxas cannot take apart. CUDA 13.0 may
// otherwise split the target of a cp.async into a register and a uniform one. With an L2 policy,
// which needs uniform registers too, it then emits an illegal instruction. scripts/check_sass.py
// looks for those.
__device__ __forceinline__ uint32_t CopyTarget(uint32_t address) {
  asm("min.u32 %0, %0, 0xffffff;" : "+r"(address));
  return address;
}

}  // namespace nibble::cuda
