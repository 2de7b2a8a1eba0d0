// A block rounds one row. Within each run of 16 columns, word t of the result has columns 2t,
// 2t + 1, 2t + 8 and 2t + 9, because those are the weights in a word of a tile.
#include "kernels/cuda/arch/fp8.cuh"
#include "kernels/cuda/launch/launch.cuh"
#include "kernels/cuda/matmul/norm_scales.cuh"
#include "kernels/cuda/matmul/round_input.h"

namespace nibble::cuda {
namespace {

constexpr int kMaxThreads = 256, kRunColumns = 16;
using Run = Values<uint32_t, kRunColumns / 2>;

// A thread keeps kHeld runs in registers, and reads any further ones twice. A block needs few
// enough registers to fit beside one of the lean wgmma kernel.
template <int kHeld>
__global__ void __launch_bounds__(kMaxThreads, 4)
    RoundToFp8Kernel(const __grid_constant__ Gemm gemm, int runs, uint4* y, float* scales) {
  __shared__ float of_warps[kMaxThreads / 32], norm_scale;
  PdlReleaseAndWait();
  const int row = blockIdx.x, stored_runs = gemm.matrix.columns / kRunColumns;
  const Run* x = reinterpret_cast<const Run*>(gemm.x) + static_cast<size_t>(row) * stored_runs;
  const auto load = [&](int run) { return run < stored_runs ? x[run] : Run{}; };
  const int first_unheld = threadIdx.x + kHeld * blockDim.x;
  Run held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = load(threadIdx.x + i * blockDim.x);
  if (gemm.norm.squares != nullptr && WarpIndex() == 0) {
    ComputeNormScales<1>(
        gemm, 1, [&](int) { return row; }, LaneIndex(), 32, &norm_scale);
  }

  __nv_bfloat162 highest = __float2bfloat162_rn(0x1p-100f);  // 448 divided by this is finite.
  const auto raise = [&](const Run& run) {
    for (const uint32_t pair : run.items) highest = __hmax2(highest, __habs2(AsPair(pair)));
  };
#pragma unroll
  for (const Run& run : held) raise(run);
#pragma unroll 1
  for (int run = first_unheld; run < runs; run += blockDim.x) raise(load(run));
  const float of_warp = LaneMax(fmaxf(__low2float(highest), __high2float(highest)));
  if (LaneIndex() == 0) of_warps[threadIdx.x / 32] = of_warp;
  __syncthreads();
  const float most = LaneMax<kMaxThreads / 32>(
      of_warps[min(threadIdx.x % (kMaxThreads / 32), blockDim.x / 32 - 1)]);

  const float factor = kMaxE4M3 / most;
  const auto store = [&](int index, const Run& run) {
    const auto word = [&](int t) {
      const float2 low = Unpack(run[t]), high = Unpack(run[t + 4]);
      return PackE4M3(low.x * factor, low.y * factor) |
             uint32_t{PackE4M3(high.x * factor, high.y * factor)} << 16;
    };
    if (index < runs)
      y[static_cast<size_t>(row) * runs + index] = {word(0), word(1), word(2), word(3)};
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) store(threadIdx.x + i * blockDim.x, held[i]);
#pragma unroll 1
  for (int run = first_unheld; run < runs; run += blockDim.x) store(run, load(run));
  // A row's Fp8Scheme::Factor has a 2^8 that only the bf16 kernels need.
  if (threadIdx.x == 0)
    scales[row] = most / kMaxE4M3 * 0x1p-8f * (gemm.norm.squares != nullptr ? norm_scale : 1);
}

}  // namespace

cudaError_t LaunchRoundToFp8(const Queue& queue, Gemm& gemm, Bf16* copy) {
  if (gemm.x_rows() > kMaxNormTokens) return cudaErrorInvalidValue;
  const int runs = Fp8Pitch(gemm.matrix) / kRunColumns;
  const auto launch = [&]<int kHeld>() {
    const Grid grid{dim3(gemm.x_rows()), std::min(RoundUp(CeilDiv(runs, kHeld), 32), kMaxThreads)};
    return Launch<RoundToFp8Kernel<kHeld>>(queue, grid, gemm, runs, reinterpret_cast<uint4*>(copy),
                                           queue.norm_scales);
  };
  const cudaError_t error =
      runs <= 2 * kMaxThreads ? launch.operator()<2>() : launch.operator()<4>();
  gemm.x = copy;
  gemm.norm = {};
  return error;
}

}  // namespace nibble::cuda
