#include "kernels/cuda/launch/launch.cuh"
#include "kernels/cuda/matmul/norm_kernels.h"
#include "kernels/cuda/matmul/norm_scales.cuh"

namespace nibble::cuda {
namespace {

// A thread takes two elements, so eight neighbouring lanes share a sum of squares. They add it up
// in the order of RowEpilogue, so that its bits do not depend on which of the two wrote it.
__global__ void NormOutputKernel(size_t pairs, size_t columns, const Bf16* h,
                                 const __grid_constant__ NormOutput norm) {
  PdlReleaseAndWait();
  ForEachItem(pairs, [&](size_t i) {
    const float2 pair = Unpack(LoadPair(h + 2 * i));
    const float* weight = norm.weight + 2 * i % columns;
    StorePair(norm.scaled + 2 * i, pair.x * weight[0], pair.y * weight[1]);
    float square = fmaf(pair.x, pair.x, pair.y * pair.y);
#pragma unroll
    for (const int step : {4, 1, 2}) square += __shfl_xor_sync(kAllLanes, square, step);
    if (2 * i % kColumnsPerSquare == 0) norm.squares[2 * i / kColumnsPerSquare] = square;
  });
}

constexpr int kNormThreads = 256, kNormTokens = kNormThreads / kNormLanes;

__global__ void NormScalesKernel(const __grid_constant__ Gemm gemm, float* scales) {
  PdlReleaseAndWait();
  const int first = blockIdx.x * kNormTokens;
  ComputeNormScales<1>(
      gemm, min(kNormTokens, gemm.x_rows() - first), [&](int token) { return first + token; },
      threadIdx.x, kNormThreads, scales + first);
}

}  // namespace

cudaError_t LaunchNormOutput(const Queue& queue, const Bf16* h, int tokens, int columns,
                             const NormOutput& norm) {
  const size_t width = columns, pairs = tokens * width / 2;
  return Launch<NormOutputKernel>(queue, GridFor(queue, pairs), pairs, width, h, norm);
}

cudaError_t LaunchNormScales(const Queue& queue, const Gemm& gemm) {
  if (gemm.x_rows() > kMaxNormTokens) return cudaErrorInvalidValue;
  return Launch<NormScalesKernel>(queue, {dim3(CeilDiv(gemm.x_rows(), kNormTokens)), kNormThreads},
                                  gemm, queue.norm_scales);
}

}  // namespace nibble::cuda
