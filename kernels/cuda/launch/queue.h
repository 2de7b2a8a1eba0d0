#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "kernels/cuda/launch/gpu_limits.h"

namespace nibble::cuda {

// What a launch needs from its device.
struct Queue {
  cudaStream_t stream;
  GpuLimits limits;
  void* scratch;       // kScratchBytes
  unsigned* arrivals;  // kArrivalCounters, which are zero between kernels
  float4* mailboxes;   // kMailboxBytes, which are empty between kernels
  float* norm_scales;  // kMaxNormTokens
  unsigned* signal;    // For SetSignal.
  // By the last kernel.
  mutable bool larger_half_is_taken = false;
};

// Launches a plain kernel that needs nothing but the queue. Each such kernel of AnyOperation
// specializes this beside its CUDA code. One that does not fails to link.
template <class Params>
cudaError_t Enqueue(const Queue& queue, const Params& params,
                    const typename Params::Buffers& buffers);

// Every kernel of the program. A device loads them all when it opens, not on their first use.
inline std::vector<const void*>& KernelSet() {
  static std::vector<const void*> kernels;
  return kernels;
}

}  // namespace nibble::cuda
