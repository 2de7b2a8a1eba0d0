#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "kernels/cuda/launch/queue.h"

namespace nibble::cuda {

// Naming a kernel in Launch enters it in the kernel set before main runs.
template <auto kKernel>
inline const bool kInKernelSet = (KernelSet().push_back(reinterpret_cast<const void*>(kKernel)),
                                  true);

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  bool lets_next_start_late = false;  // Only after its own wait.
};

// Kernels that want half of every multiprocessor take the larger half in turns. It goes to any
// whose predecessor would not leave it exactly one place on each.
inline int SharedBytesFor(const Queue& queue, const Grid& grid) {
  const GpuLimits& limits = queue.limits;
  queue.larger_half_is_taken = !queue.larger_half_is_taken && !grid.lets_next_start_late &&
                               grid.shared_bytes == limits.half_shared_bytes() &&
                               grid.blocks.x == limits.sm_count && limits.pdl;
  return queue.larger_half_is_taken ? limits.larger_half_bytes() : grid.shared_bytes;
}

// The kernel may start before the one ahead of it has ended. So it must call PdlWait
// before it writes anything or reads what a kernel wrote, and must not read that through __ldg or
// a `const __restrict__` pointer, which the compiler may load early.
template <auto kKernel, class... Arguments>
cudaError_t Launch(const Queue& queue, const Grid& grid, const Arguments&... arguments) {
  static_cast<void>(kInKernelSet<kKernel>);
  // So that a GPU under lower limits refuses what a smaller one would.
  if (grid.shared_bytes > queue.limits.block_shared_bytes) return cudaErrorInvalidValue;
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = SharedBytesFor(queue, grid);
  config.stream = queue.stream;
  config.attrs = &overlap;
  config.numAttrs = queue.limits.pdl ? 1 : 0;
  return cudaLaunchKernelEx(&config, kKernel, arguments...);
}

// For kernels that loop over `count` items with ForEachItem.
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
