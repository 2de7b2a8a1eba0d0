// The weighted sum of each token's expert products, in the order of its picks.
#include "kernels/cuda/launch/launch.cuh"
#include "kernels/cuda/matmul/epilogue.cuh"
#include "kernels/cuda/moe/combine.h"

namespace nibble::cuda {
namespace {

constexpr int kCombineThreads = 128;

__device__ float Widened(float value) { return value; }
__device__ float Widened(Bf16 value) { return ToFloat(value); }

// A thread takes one share of one token: the rows of a RowEpilogue<kWidth>. It loads the routes
// before the PDL wait if it may.
template <int kWidth, class Part>
__global__ void __launch_bounds__(kCombineThreads)
    CombineKernel(const __grid_constant__ Gemm output, int shares, const Part* parts,
                  const __grid_constant__ CombineRoutes routes) {
  using Rows = RowEpilogue<kWidth>;
  using Terms = Values<Part, 2 * kWidth>;
  constexpr int kSharesOfTile = 8 / kWidth, kBatch = sizeof(Terms) <= 16   ? 12
                                                     : sizeof(Terms) <= 32 ? 9
                                                                           : 4;
  PdlLaunchDependents();
  const int token = blockIdx.x, share = blockIdx.y * kCombineThreads + threadIdx.x;
  if (!routes.readable_early || share >= shares) PdlWait();
  if (share >= shares) return;
  const int columns = output.matrix.rows;
  const int column = share / kSharesOfTile * kTileRows + share % kSharesOfTile * kWidth;
  const Rows rows(output, column);
  typename Rows::Operands operands;
  typename Rows::Sums sums{};
#pragma unroll 1
  for (int first = 0; first < routes.top_k; first += kBatch) {
    int indices[kBatch];
    float weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int assignment = token * routes.top_k + min(first + i, routes.top_k - 1);
      indices[i] = routes.places != nullptr ? __ldcg(routes.places + assignment) : assignment;
      weights[i] = __ldcg(routes.weights + assignment);
    }
    PdlWait();
    operands = rows.Fetch(token);
    Terms terms[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= routes.top_k) continue;
      const Part* part = parts + static_cast<size_t>(indices[i]) * columns;
      if constexpr (kWidth == 8) {
        terms[i] = *reinterpret_cast<const Terms*>(part + column);
      } else if constexpr (std::is_same_v<Part, Bf16>) {
        for (const int half : {0, 1})
          reinterpret_cast<uint32_t*>(&terms[i])[half] = LoadPair(part + column + 8 * half);
      } else {
        const auto at = [&](int j) { return part[min(column + j, columns - 1)]; };
        terms[i] = {at(0), at(1), at(8), at(9)};
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch * 2 * kWidth; ++i) {
      const int pick = i / (2 * kWidth), j = i % (2 * kWidth);
      if (first + pick < routes.top_k)
        sums[j] = fmaf(weights[pick], Widened(terms[pick][j]), sums[j]);
    }
  }
  rows.Finish(token, sums, 1, operands);
}

}  // namespace

template <class Part>
cudaError_t LaunchCombine(const Queue& queue, const ExpertCombineParams& params, const Part* parts,
                          const CombineRoutes& routes, const Epilogue& epilogue) {
  const Gemm output = Gemm::OfEpilogue(params.columns, params.routes.tokens, epilogue);
  // With many tokens there are threads enough for each to take a whole tile, in wide loads.
  const bool whole_tiles = output.tokens > 256 && params.columns % kTileRows == 0 &&
                           reinterpret_cast<uintptr_t>(parts) % 16 == 0;
  const int shares = (whole_tiles ? 1 : 4) * CeilDiv(params.columns, kTileRows);
  const Grid grid{dim3(output.tokens, CeilDiv(shares, kCombineThreads)), kCombineThreads};
  return whole_tiles ? Launch<CombineKernel<8, Part>>(queue, grid, output, shares, parts, routes)
                     : Launch<CombineKernel<2, Part>>(queue, grid, output, shares, parts, routes);
}

template cudaError_t LaunchCombine(const Queue&, const ExpertCombineParams&, const float*,
                                   const CombineRoutes&, const Epilogue&);
template cudaError_t LaunchCombine(const Queue&, const ExpertCombineParams&, const Bf16*,
                                   const CombineRoutes&, const Epilogue&);

}  // namespace nibble::cuda
