// HeadPreparation as a launch of its own, for the steps in which decode attention cannot do it.
// Each warp takes up to kHeadsAtOnce heads of one token, and starts all their loads before it uses
// any.
#include "base/math.h"
#include "kernels/cuda/attention/head_preparer.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 128, kHeadsAtOnce = 10;

template <int kDim>
__global__ void HeadPreparationKernel(const __grid_constant__ Attention a, int heads) {
  PdlLaunchDependents();
  const int token_warps = CeilDiv(heads, kHeadsAtOnce),
            warp = blockIdx.x * (kThreads / 32) + WarpIndex();
  if (warp / token_warps >= a.tokens) return PdlWait();
  const int first = warp % token_warps * kHeadsAtOnce;
  const HeadPreparer<kDim> preparer(a, warp / token_warps);
  PdlWait();
  typename HeadPreparer<kDim>::HeadValues values[kHeadsAtOnce];
#pragma unroll
  for (int i = 0; i < kHeadsAtOnce; ++i)
    values[i] = preparer.Load(preparer.Source(min(first + i, heads - 1)));
#pragma unroll
  for (int i = 0; i < kHeadsAtOnce; ++i) values[i] = preparer.Prepare(first + i, values[i]);
#pragma unroll
  for (int i = 0; i < kHeadsAtOnce; ++i) {
    if (first + i < heads) preparer.StoreToGlobal(preparer.Target(first + i), values[i]);
  }
}

}  // namespace

cudaError_t LaunchHeadPreparation(const Queue& queue, const Attention& a) {
  const int heads = a.query_heads + 2 * a.cache.kv_heads;
  const Grid grid{dim3(CeilDiv(CeilDiv(heads, kHeadsAtOnce) * a.tokens, kThreads / 32)), kThreads};
  return a.cache.head_dim <= 128
             ? Launch<HeadPreparationKernel<128>>(queue, grid, a, heads)
             : Launch<HeadPreparationKernel<kMaxPreparedDim>>(queue, grid, a, heads);
}

}  // namespace nibble::cuda
