// The kernels that turn an MoE router's scores into routes: the top-k, and the counting sort of the
// assignments by expert. The sort is stable, so its result does not depend on timing.
#include "kernels/cuda/launch/launch.cuh"
#include "kernels/cuda/matmul/top_experts.cuh"
#include "kernels/cuda/moe/routing.h"

namespace nibble::cuda {
namespace {

// Each warp takes one token.
template <int kEach>
__global__ void RouterKernel(const Router params, const float* scores, const float* scales,
                             int32_t* selected, float* routing) {
  PdlReleaseAndWait();
  const auto [tokens, all_experts, picks] = params.all_routes();
  const int lane = LaneIndex();
  const size_t token = blockIdx.x * (blockDim.x / 32) + WarpIndex();
  if (token >= tokens) return;
  const TopExperts<kEach> top(scores + token * all_experts, params.routes.experts,
                              params.routes.top_k, params.has_shared);
  const float weight = top.Weight(params.renormalize);
  if (lane >= picks) return;
  selected[token * picks + lane] = top.expert();
  routing[token * picks + lane] = weight * (params.scaled ? scales[top.expert()] : 1);
}

__global__ void PatternKernel(const RoutePatternParams params, size_t count, int32_t* selected,
                              float* routing) {
  PdlReleaseAndWait();
  const Routes& routes = params.routes;
  ForEachItem(count, [&](size_t i) {
    selected[i] = i % (params.pattern == RoutePattern::kBalanced ? routes.experts : routes.top_k);
    routing[i] = 1.0f / routes.top_k;
  });
}

// Each block takes one expert, and reads all the assignments twice, with a slice for each warp. The
// first pass counts those of lower experts, which gives the expert's offset, and the second places
// its own. So no block waits for another, and nothing is atomic.
__global__ void SortKernel(const Routes routes, const int32_t* selected, int32_t* offsets,
                           int32_t* sources, int32_t* places) {
  __shared__ int2 of_warps[32];
  PdlReleaseAndWait();
  constexpr int kBatch = 8;  // This many loads are in flight together.
  const int expert = blockIdx.x, lane = LaneIndex(), warp = WarpIndex(), warps = blockDim.x / 32;
  const int count = routes.tokens * routes.top_k, length = CeilDiv(count, warps);
  const int end = min(count, (warp + 1) * length);
  const auto for_each = [&](auto visit) {
    for (int first = warp * length; first < end; first += 32 * kBatch) {
      int chosen[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int index = first + 32 * i + lane;
        chosen[i] = index < end ? selected[index] : routes.experts;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) visit(chosen[i], first + 32 * i + lane);
    }
  };

  int lower = 0, own = 0;
  for_each([&](int chosen, int) {
    lower += chosen < expert;
    own += chosen == expert;
  });
  const int2 counts = {__reduce_add_sync(kAllLanes, lower), __reduce_add_sync(kAllLanes, own)};
  if (lane == 0) of_warps[warp] = counts;
  __syncthreads();
  const int offset = __reduce_add_sync(kAllLanes, lane < warps ? of_warps[lane].x : 0);
  if (threadIdx.x == 0) {
    offsets[expert] = offset;
    if (expert == 0) offsets[routes.experts] = count;
  }

  int next = offset + __reduce_add_sync(kAllLanes, lane < warp ? of_warps[lane].y : 0);
  for_each([&](int chosen, int assignment) {
    const unsigned matches = __ballot_sync(kAllLanes, chosen == expert);
    if (chosen == expert) {
      const int place = next + __popc(matches & ((1u << lane) - 1));
      sources[place] = assignment / routes.top_k;
      places[assignment] = place;
    }
    next += __popc(matches);
  });
}

// Does the top-k and the sort of up to 32 tokens in one block, with a warp for each token. Each
// expert gets a mask of the tokens that picked it. A prefix sum over the masks' counts gives the
// offsets, and the bits below a token's own give its place after the offset.
template <int kEach>
__global__ void __launch_bounds__(1024)
    RouteAndSortKernel(const Router params, const RouterBuffers router,
                       const ExpertSortBuffers sort) {
  // Lane l reads the masks of the experts from l * kEach on.
  __shared__ Values<uint32_t, kEach> tokens_of[32];
  const Routes all = params.all_routes();
  const int experts = params.routes.experts, top_k = params.routes.top_k;
  const int lane = LaneIndex(), token = WarpIndex(), assignment = token * all.top_k + lane;
  PdlLaunchDependents();
  if (token == 0) tokens_of[lane] = {};
  __syncthreads();
  PdlWait();
  const TopExperts<kEach> top(router.scores.data() + token * all.experts, experts, top_k,
                              params.has_shared);
  const int owner = top.expert() / kEach, within = top.expert() % kEach;
  if (lane < top_k) atomicOr(&tokens_of[owner][within], 1u << token);
  const float scale = params.scaled ? router.scales.data()[top.expert()] : 1;
  const float weight = top.Weight(params.renormalize);
  __syncthreads();

  int counts[kEach], count = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) count += counts[i] = __popc(tokens_of[lane][i]);
  int offset = LanePrefixSum(count) - count, place = 0;
#pragma unroll
  for (int i = 0; i < kEach; offset += counts[i++]) {
    if (token == 0 && lane * kEach + i < experts) sort.offsets.data()[lane * kEach + i] = offset;
    const int theirs = __shfl_sync(kAllLanes, offset, owner);
    if (i == within) place = theirs;
  }
  if (threadIdx.x <= params.has_shared)
    sort.offsets.data()[experts + lane] = all.tokens * (top_k + lane);
  if (lane >= all.top_k) return;
  place = lane < top_k ? place + __popc(tokens_of[owner][within] & ((1u << token) - 1))
                       : all.tokens * top_k + token;
  router.selected.data()[assignment] = top.expert();
  router.routing.data()[assignment] = weight * scale;
  sort.sources.data()[place] = token;
  sort.places.data()[assignment] = place;
}

}  // namespace

cudaError_t LaunchRouter(const Queue& queue, const Router& p, const RouterBuffers& b) {
  constexpr int kWarps = 4;
  const Grid grid{dim3(CeilDiv(p.routes.tokens, kWarps)), 32 * kWarps};
  const auto launch = [&]<int kEach>() {
    return Launch<RouterKernel<kEach>>(queue, grid, p, b.scores.data(), b.scales.data(),
                                       b.selected.data(), b.routing.data());
  };
  if (p.routes.experts <= 4 * 32) return launch.operator()<4>();
  return p.routes.experts <= 8 * 32 ? launch.operator()<8>()
                                    : launch.operator()<kMaxExperts / 32>();
}

template <>
cudaError_t Enqueue(const Queue& queue, const RouterParams& p, const RouterBuffers& b) {
  return LaunchRouter(queue, {p}, b);
}

template <>
cudaError_t Enqueue(const Queue& queue, const RoutePatternParams& p, const RoutePatternBuffers& b) {
  const size_t count = b.selected.size();
  return Launch<PatternKernel>(queue, GridFor(queue, count), p, count, b.selected.data(),
                               b.routing.data());
}

template <>
cudaError_t Enqueue(const Queue& queue, const ExpertSortParams& p, const ExpertSortBuffers& b) {
  const int warps = std::min<size_t>(32, CeilDiv<size_t>(b.selected.size(), 256));
  return Launch<SortKernel>(queue, {dim3(p.routes.experts), 32 * warps}, p.routes,
                            b.selected.data(), b.offsets.data(), b.sources.data(), b.places.data());
}

cudaError_t LaunchRouteAndSort(const Queue& queue, const Router& p, const RouterBuffers& router,
                               const ExpertSortBuffers& sort) {
  const Grid grid{dim3(1), 32 * p.routes.tokens};
  return p.routes.experts <= 4 * 32 ? Launch<RouteAndSortKernel<4>>(queue, grid, p, router, sort)
                                    : Launch<RouteAndSortKernel<8>>(queue, grid, p, router, sort);
}

}  // namespace nibble::cuda
