#pragma once

#include <atomic>
#include <deque>

namespace nibble::cuda {

// One instantiation of a __global__ function.
struct Kernel {
  const void* function;
  // Whether this process has launched it. scripts/test-gpu checks the sanitizers' coverage by this.
  std::atomic<bool> was_launched = false;
};

// Every kernel of the program, complete before main runs. A device loads them all when it opens, so
// that no request waits for CUDA's lazy loading.
inline std::deque<Kernel>& KernelSet() {
  static std::deque<Kernel> kernels;
  return kernels;
}

}  // namespace nibble::cuda
