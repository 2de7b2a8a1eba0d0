// Programmatic dependent launch (PDL), which lets a kernel start while its predecessor in the
// stream still runs. kernels/spec/early_read.h states what a kernel may do before its PdlWait.
// Before Hopper kernels never overlap, and the three Pdl functions do nothing.
#pragma once

#include "kernels/cuda/arch/warp.cuh"

namespace nibble::cuda {

// Lets the next kernel start, once every block of this one has called this or ended.
__device__ __forceinline__ void PdlLaunchDependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
// Waits until the previous kernel has ended and its writes are visible. The SASS is ACQBULK.
__device__ __forceinline__ void PdlWait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
// The first statement of a kernel that has nothing to read early.
__device__ __forceinline__ void PdlReleaseAndWait() {
  PdlLaunchDependents();
  PdlWait();
}

// A flag in global memory, by which a kernel tells a later one that an input is readable before
// that kernel's PdlWait. A warp that sees the flag on also sees every write that its sender saw.
__device__ __forceinline__ void SetSignal(unsigned* signal, bool on) {
  asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(signal), "r"(unsigned{on}) : "memory");
}
__device__ __forceinline__ void AwaitSignal(const unsigned* signal) {
  unsigned on;
  do {
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(on) : "l"(signal) : "memory");
  } while (__any_sync(kAllLanes, on == 0));
}

}  // namespace nibble::cuda
