// HeadPreparation as a launch of its own, for the steps in which decode attention cannot do it.
// Each warp takes up to kHeadsAtOnce heads of one token, and starts all their loads before it uses
// any.
#include "base/math.h"
#include "kernels/cuda/attention/head_preparer.cuh"
#include "kernels/cuda/launch/launch.cuh"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 128;
template <int kDim>
constexpr int kHeadsAtOnce = kDim <= 128   ? 12
                             : kDim <= 256 ? 10
                                           : 5;

template <int kDim, class Element>
__global__ void HeadPreparationKernel(const __grid_constant__ Attention a, int heads) {
  using Preparer = HeadPreparer<kDim, Element>;
  constexpr int kCount = kHeadsAtOnce<kDim>;
  PdlLaunchDependents();
  const int token_warps = CeilDiv(heads, kCount), warp = blockIdx.x * (kThreads / 32) + WarpIndex();
  if (warp / token_warps >= a.tokens) return PdlWait();
  const int first = warp % token_warps * kCount;
  const Preparer preparer(a, warp / token_warps, a.preparation.grid_positions != nullptr);
  float narrowings[kCount];
  const float lanes_narrowing = preparer.Narrowing(min(first + LaneIndex(), heads - 1));
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    narrowings[i] = kIsFp8<Element> ? __shfl_sync(kAllLanes, lanes_narrowing, i) : 0;
  PdlWait();
  typename Preparer::HeadValues values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    values[i] = preparer.Load(preparer.Source(min(first + i, heads - 1)));
  float scales[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) scales[i] = 1;
  if (preparer.has_norms()) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float squares = LaneSum(preparer.Squares(values[i]));
      scales[i] = preparer.NormScale(first + i, preparer.InverseRmsOf(squares));
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    values[i] = preparer.Prepare(first + i, values[i], scales[i], narrowings[i]);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (first + i < heads)
      preparer.StoreToGlobal(preparer.Target(first + i), values[i], narrowings[i]);
  }
}

}  // namespace

cudaError_t LaunchHeadPreparation(const Queue& queue, const Attention& a) {
  const int heads = a.query_heads + (a.preparation.kv_parts > 0 ? 2 * a.cache.kv_heads : 0);
  return WithHeadsOf(a.cache, [&]<int kDim, class Element>() {
    const int warps = CeilDiv(heads, kHeadsAtOnce<kDim>) * a.tokens;
    return Launch<HeadPreparationKernel<std::max(kDim, 128), Element>>(
        queue, {dim3(CeilDiv(warps, kThreads / 32)), kThreads}, a, heads);
  });
}

}  // namespace nibble::cuda
