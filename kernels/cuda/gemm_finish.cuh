// The end of a block of a matrix product: from its warps' sums to the epilogue.
#pragma once

#include "kernels/cuda/gemm_epilogue.cuh"
#include "kernels/cuda/gemm_share.cuh"

namespace nibble::cuda {

// Adds up the sums of the column warps and then of the splits, each in a fixed order, and runs the
// epilogue. `buffer` is [column warp][token][row]; this waits for the block to have written it.
template <int kOctets>
__device__ void FinishBlock(const GemmLaunch& launch, const BlockShare& share, float* buffer,
                            const float* norm_scales) {
  const GemmPlan& plan = launch.plan;
  // A thread has one quartet of rows, and every `stride`th token from `first`.
  const int quartets = plan.row_warps * kUnitRows / 4, quartet = threadIdx.x % quartets;
  const int first = threadIdx.x / quartets, stride = 4 * plan.column_warps;
  const int row = quartet / 4 * kTileRows + quartet % 4 * 2;
  const RowQuartet rows(launch.gemm, share.first_unit * kUnitRows + row);
  RowQuartet::Operands ahead = rows.Fetch(share.first_token + first);
  for (int token = first + stride; token < share.tokens; token += stride) {
    rows.PrefetchOperands(share.first_token + token);
  }
  __syncthreads();

  const auto at = [&](int token) {
    return reinterpret_cast<float2*>(buffer + token * plan.sums_pitch() + row);
  };
  int warps = plan.column_warps;
  const auto sum_warps = [&](int token) {
    float4 sum{};
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) {
      const float2* from = at(warp * 8 * kOctets + token);
      sum = AddWeighted(sum, 1, {from[0].x, from[0].y, from[4].x, from[4].y});
    }
    return sum;
  };

  const ExpertRoutes& routes = launch.gemm.routes;
  if (plan.splits > 1 || routes.routed == Routed::kReduced) {
    const int split_size = plan.block_sums() / 4;
    float4* parts = launch.split_sums + share.piece * plan.splits * split_size + quartet;
    for (int token = first; token < share.tokens; token += stride) {
      parts[share.split * split_size + token * quartets] = sum_warps(token);
    }
    if (!IsLastToArrive(launch.arrivals + share.piece, plan.splits)) return;
    constexpr int kBatch = kOctets == 1 ? 1 : 4;  // Tokens whose loads travel together.
    for (int token = first; token < share.tokens; token += kBatch * stride) {
      float4 sums[kBatch] = {};
#pragma unroll 4
      for (int split = 0; split < plan.splits; ++split) {
        const float weight = kOctets == 1 && routes.routed == Routed::kReduced
                                 ? routes.weights[share.first_token * plan.splits + split]
                                 : 1;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int index = token + i * stride < share.tokens ? token + i * stride : token;
          sums[i] =
              AddWeighted(sums[i], weight, __ldcg(parts + split * split_size + index * quartets));
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (token + i * stride >= share.tokens) break;
        at(token + i * stride)[0] = {sums[i].x, sums[i].y};
        at(token + i * stride)[4] = {sums[i].z, sums[i].w};
      }
    }
    warps = 1;
  }

#pragma unroll 1
  for (int token = first; token < share.tokens; token += stride) {
    const RowQuartet::Operands operands = ahead;
    if (token + stride < share.tokens) ahead = rows.Fetch(share.first_token + token + stride);
    rows.Finish(share.first_token + token, sum_warps(token),
                launch.gemm.norm.squares != nullptr ? norm_scales[token] : 1, operands);
  }
}

}  // namespace nibble::cuda
