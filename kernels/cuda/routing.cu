#include "kernels/cuda/gemm_epilogue.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/routing.h"
#include "kernels/spec/sampling.h"

namespace nibble::cuda {
namespace {

// A warp for each token. A lane holds kEach scores, and ends up with the slot of its own index.
template <int kEach>
__global__ void RouterKernel(const RouterParams params, const float* scores, const float* scales,
                             int32_t* selected, float* routing) {
  TakeTurn();
  const auto [tokens, experts, top_k] = params.routes;
  const int lane = LaneIndex();
  const size_t token = blockIdx.x * (blockDim.x / 32) + WarpIndex();
  if (token >= tokens) return;
  uint32_t keys[kEach];  // 0 once taken, and past the last expert.
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int expert = 32 * i + lane;
    keys[i] = expert < experts ? KeyOf(FiniteLogit(scores[token * experts + expert])) : 0;
  }

  int my_expert = 0;
  float my_score = 0;
  for (int slot = 0; slot < top_k; ++slot) {
    uint32_t key = 0;
    int expert = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (keys[i] > key) expert = 32 * i + lane;
      key = max(key, keys[i]);
    }
    const uint32_t highest = __reduce_max_sync(kAllLanes, key);
    expert = __reduce_min_sync(kAllLanes, key == highest ? expert : experts);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (expert == 32 * i + lane) keys[i] = 0;
    }
    if (lane == slot) {
      my_expert = expert;
      my_score = ValueOf(highest);
    }
  }

  const float best = __shfl_sync(kAllLanes, my_score, 0);
  const float odds = lane < top_k ? expf(my_score - best) : 0;
  float total = odds;
  if (!params.renormalize) {
#pragma unroll
    for (const uint32_t key : keys) total += key != 0 ? expf(ValueOf(key) - best) : 0;
  }
  total = LaneSum(total);
  if (lane >= top_k) return;
  selected[token * top_k + lane] = my_expert;
  routing[token * top_k + lane] = odds / total * (params.scaled ? scales[my_expert] : 1);
}

__global__ void PatternKernel(const RoutePatternParams params, size_t count, int32_t* selected,
                              float* routing) {
  TakeTurn();
  const Routes& routes = params.routes;
  ForEachItem(count, [&](size_t i) {
    selected[i] = i % (params.pattern == RoutePattern::kBalanced ? routes.experts : routes.top_k);
    routing[i] = 1.0f / routes.top_k;
  });
}

// A block for each expert, which reads all the assignments: those of lower experts give its offset,
// and it places its own. So no block waits for another, and nothing is atomic.
__global__ void SortKernel(const Routes routes, const int32_t* selected, int32_t* offsets,
                           int32_t* sources, int32_t* places) {
  __shared__ int2 of_warps[32];
  TakeTurn();
  constexpr int kBatch = 8;  // Loads that travel together.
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

// An item is one RowQuartet of one token. `output` is a product that has only its epilogue.
__global__ void CombineKernel(const __grid_constant__ Gemm output, int top_k, int quartets,
                              const float* parts, const int32_t* places, const float* routing) {
  TakeTurn();
  const int columns = output.matrix.rows;
  ForEachItem(static_cast<size_t>(output.tokens) * quartets, [&](size_t item) {
    const int token = item / quartets, quartet = item % quartets;
    const int column = quartet / 4 * kTileRows + quartet % 4 * 2;
    const RowQuartet rows(output, column);
    const RowQuartet::Operands operands = rows.Fetch(token);
    float4 sum{};
#pragma unroll 4
    for (int slot = 0; slot < top_k; ++slot) {
      const size_t assignment = static_cast<size_t>(token) * top_k + slot;
      const float* part = parts + (places != nullptr ? places[assignment] : assignment) * columns;
      const auto at = [&](int i) { return part[min(column + i, columns - 1)]; };
      sum = AddWeighted(sum, routing[assignment], {at(0), at(1), at(8), at(9)});
    }
    rows.Finish(token, sum, 1, operands);
  });
}

}  // namespace

cudaError_t Enqueue(const Queue& queue, const RouterParams& p, const RouterBuffers& b) {
  constexpr int kWarps = 4;
  const Grid grid{dim3(CeilDiv(p.routes.tokens, kWarps)), 32 * kWarps};
  if (p.routes.experts <= 4 * 32) {
    return Launch<RouterKernel<4>>(queue, grid, p, b.scores.data(), b.scales.data(),
                                   b.selected.data(), b.routing.data());
  }
  return Launch<RouterKernel<kMaxExperts / 32>>(queue, grid, p, b.scores.data(), b.scales.data(),
                                                b.selected.data(), b.routing.data());
}

cudaError_t Enqueue(const Queue& queue, const RoutePatternParams& p, const RoutePatternBuffers& b) {
  const size_t count = b.selected.size();
  return Launch<PatternKernel>(queue, GridFor(queue, count), p, count, b.selected.data(),
                               b.routing.data());
}

cudaError_t Enqueue(const Queue& queue, const ExpertSortParams& p, const ExpertSortBuffers& b) {
  const int warps = std::min<size_t>(32, CeilDiv<size_t>(b.selected.size(), 256));
  return Launch<SortKernel>(queue, {dim3(p.routes.experts), 32 * warps}, p.routes,
                            b.selected.data(), b.offsets.data(), b.sources.data(), b.places.data());
}

cudaError_t LaunchCombine(const Queue& queue, const ExpertCombineParams& p, const float* parts,
                          const int32_t* places, const float* routing, const Epilogue& epilogue) {
  Gemm output{};
  output.matrix.rows = p.columns;
  output.tokens = p.routes.tokens;
  output.epilogue = epilogue;
  const int quartets = 4 * CeilDiv(p.columns, kTileRows);
  return Launch<CombineKernel>(queue, GridFor(queue, static_cast<size_t>(output.tokens) * quartets),
                               output, p.routes.top_k, quartets, parts, places, routing);
}

}  // namespace nibble::cuda
