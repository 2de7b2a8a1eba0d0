// The one way to launch a kernel.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "kernels/cuda/launch/kernel_set.h"
#include "kernels/cuda/launch/queue.h"

namespace nibble::cuda {

// Instantiating Launch for a kernel instantiates this, which enters the kernel in the set.
template <auto kKernel>
inline Kernel& kernel_entry = KernelSet().emplace_back(reinterpret_cast<const void*>(kKernel));

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;                   // The least dynamic shared memory that a block needs.
  bool releases_dependents_late = false;  // See SmSharing::Request.
  int cluster = 1;                        // This many consecutive blocks form a cluster, on Hopper.
};

// Launches with PDL where the GPU has it. The kernel may then start before its predecessor has
// ended, so it must follow the rules of kernels/spec/early_read.h.
template <auto kKernel, class... Arguments>
cudaError_t Launch(const Queue& queue, const Grid& grid, const Arguments&... arguments) {
  // A GPU that imitates a smaller one must refuse what the smaller one would.
  if (grid.shared_bytes > queue.limits.block_shared_bytes) return cudaErrorInvalidValue;
  kernel_entry<kKernel>.was_launched.store(true, std::memory_order_relaxed);
  cudaLaunchAttribute attributes[2], *next = attributes;
  if (queue.limits.pdl) {
    next->id = cudaLaunchAttributeProgrammaticStreamSerialization;
    next++->val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    next->id = cudaLaunchAttributeClusterDimension;
    next++->val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = queue.sm_sharing->Grant(
      queue.limits,
      {static_cast<int>(grid.blocks.x), grid.shared_bytes, grid.releases_dependents_late});
  config.stream = queue.stream;
  config.attrs = attributes;
  config.numAttrs = next - attributes;
  return cudaLaunchKernelEx(&config, kKernel, arguments...);
}

// The grid of a kernel that goes over `count` items with ForEachItem, which is a grid-stride loop.
inline Grid GridFor(const Queue& queue, size_t count) {
  constexpr int kThreads = 256;
  const size_t blocks =
      std::min<size_t>((count + kThreads - 1) / kThreads, queue.limits.sm_count * size_t{32});
  return {dim3(blocks), kThreads};
}

template <class Body>
__device__ void ForEachItem(size_t count, Body body) {
  const size_t stride = size_t{gridDim.x} * blockDim.x;
  for (size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride) body(i);
}

}  // namespace nibble::cuda
