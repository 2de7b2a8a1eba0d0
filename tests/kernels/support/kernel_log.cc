// If NIBBLE_KERNEL_LOG names a file, the test program ends by writing a line to it for each CUDA
// kernel: 1 or 0 for whether the kernel was launched, a tab, and its name. scripts/test-gpu reads
// these files.
#include <cuda_runtime_api.h>
#include <cxxabi.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <memory>

#include "kernels/cuda/launch/kernel_set.h"

namespace nibble::test {
namespace {

class KernelLog : public testing::Environment {
 public:
  void TearDown() override {
    const char* path = std::getenv("NIBBLE_KERNEL_LOG");
    if (path == nullptr) return;
    std::ofstream log(path);
    for (const cuda::Kernel& kernel : cuda::KernelSet()) {
      const char* symbol = nullptr;
      ASSERT_EQ(cudaFuncGetName(&symbol, kernel.function), cudaSuccess);
      const std::unique_ptr<char, decltype(&std::free)> name(
          abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), &std::free);
      log << kernel.was_launched.load() << '\t' << (name ? name.get() : symbol) << '\n';
    }
    ASSERT_TRUE(log.flush()) << "cannot write " << path;
  }
};

const testing::Environment* const kKernelLog = testing::AddGlobalTestEnvironment(new KernelLog);

}  // namespace
}  // namespace nibble::test
