#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/launch/gpu_limits.h"
#include "kernels/cuda/launch/sm_sharing.h"

namespace nibble::cuda {

// What a launch needs from its device, which owns all of it.
struct Queue {
  cudaStream_t stream;
  GpuLimits limits;
  SmSharing* sm_sharing;  // The only host state that a launch changes. Only Launch uses it.

  // The rest is device memory.
  void* scratch;       // kScratchBytes, whose contents last for one launch.
  unsigned* arrivals;  // kArrivalCounters counters, which each kernel leaves at zero.
  float4* mailboxes;   // kMailboxBytes of mailboxes, which each kernel leaves empty.
  float* norm_scales;  // The 1 / rms of up to kMaxNormTokens tokens, for the next product.
  unsigned* signal;    // The flag of SetSignal and AwaitSignal.
};

// Launches a plain kernel that needs nothing but the queue. Each such kernel of AnyOperation
// specializes this beside its CUDA code. One that does not fails to link.
template <class Params>
cudaError_t Enqueue(const Queue& queue, const Params& params,
                    const typename Params::Buffers& buffers);

}  // namespace nibble::cuda
