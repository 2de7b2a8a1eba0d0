// Kernels that do nothing but use one resource, to measure how much of it there is.
#include "base/math.h"
#include "bench/cuda/roof.h"
#include "kernels/cuda/arch/sm90.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 256, kSteps = 4096, kTokenTiles = 32, kOperandBytes = 32 << 10;

// The stores to `sink` keep the compiler from dropping the work.
__global__ void ReadKernel(const uint4* data, size_t count, uint32_t* sink) {
  PdlReleaseAndWait();
  constexpr int kBatch = 8;
  const size_t first = size_t{blockIdx.x} * kBatch * kThreads + threadIdx.x;
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const uint4 words = __ldcs(data + min(first + i * kThreads, count - 1));
    bits ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  if (bits == 1) *sink = bits;
}

__global__ void __launch_bounds__(kThreads) ProductKernel(const uint4* operands, float* sink) {
  extern __shared__ __align__(1024) uint4 lines[];
  PdlReleaseAndWait();
  for (int i = threadIdx.x; i < kOperandBytes / 16; i += kThreads) lines[i] = operands[i];
  uint32_t a[4][4];
#pragma unroll
  for (int j = 0; j < 4; ++j) reinterpret_cast<uint4&>(a[j]) = operands[4 * threadIdx.x + j];
  float sums[kTokenTiles][4] = {};
#if NIBBLE_HAS_WGMMA
  FenceProxyAsync();
  __syncthreads();
#endif
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step) {
#if NIBBLE_HAS_WGMMA
    BeginWgmmas();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      Wgmma<kTokenTiles>(sums, a[j], WgmmaDescriptor(SharedAddress(lines) / 16 + 2 * j), true);
    }
    CommitWgmmas();
    AwaitWgmmasBut<0>();
    Pin<kTokenTiles>(sums);
#else
#pragma unroll
    for (int i = 0; i < 4 * kTokenTiles; ++i) {
      Mma(sums[i % kTokenTiles], a[i / kTokenTiles], a[i % 4][i / 4 % 4], a[i / 4 % 4][i % 4]);
    }
#endif
  }
  float total = 0;
#pragma unroll
  for (int i = 0; i < 4 * kTokenTiles; ++i) total += sums[i / 4][i % 4];
  if (total == 1) *sink = total;
}

}  // namespace

cudaError_t LaunchRead(const Queue& queue, const void* data, size_t bytes) {
  const size_t count = bytes / sizeof(uint4);
  return Launch<ReadKernel>(queue, {dim3(CeilDiv<size_t>(count, 8 * kThreads)), kThreads},
                            static_cast<const uint4*>(data), count,
                            static_cast<uint32_t*>(queue.scratch));
}

cudaError_t LaunchProducts(const Queue& queue, const void* operands, double& operations) {
  const int blocks = queue.limits.sm_count;
  operations = 2.0 * blocks * (kThreads / 32 * 16) * (8 * kTokenTiles) * 64 * kSteps;
  return Launch<ProductKernel>(queue, {dim3(blocks), kThreads, kOperandBytes},
                               static_cast<const uint4*>(operands),
                               static_cast<float*>(queue.scratch));
}

}  // namespace nibble::cuda
