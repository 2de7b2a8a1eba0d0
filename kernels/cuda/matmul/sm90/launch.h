// The parameters of the wgmma kernel.
#pragma once

#include <cuda.h>

#include "kernels/cuda/matmul/gemm.h"

namespace nibble::cuda {

// Who works out the norm scales of a deferred norm.
enum class NormScales {
  kNone,
  kByEarlierKernel,  // The input x has more than kOwnNormTokens rows, or is in FP8.
  kByProducer,       // The producer of an unrouted product has three idle warps.
  kByConsumers,      // A grouped product's producer has no idle warps, so the consumers do it.
};

struct WgmmaLaunch {
  WgmmaPlan plan;
  int x_pitch;         // It counts pairs of FP8 columns as one, so a line is always kTileColumns.
  float4* split_sums;  // Scratch memory for the segments of split work tiles.
  // Counters at which splits meet. In a grouped product, the first one hands out the items.
  unsigned* arrivals;
  const float* earlier_scales;  // For NormScales::kByEarlierKernel, by row of x.
  NormScales norm_scales;
  bool rereads_weights;  // If it is false, the weights are marked for early eviction from L2.
  bool stores_lines;     // This is CanStoreLines.
  // Whether the TMA loads a grouped product's x, which it can if that is in the order of the sorted
  // assignments. Only the whole-SM kernel has the code for it.
  bool maps_runs;
  Gemm gemm;
  // The TMA's view of each band of the weights, as [matrix][row of supertiles][half of a
  // supertile][word]. A box is the weights of one stage.
  CUtensorMap weights_maps[kMaxBands];
  // Its view of x, with zeros past the last row. A box is a block's share of the lines of one stage
  // or, with maps_runs, kRunBoxLines of them.
  CUtensorMap x_map;
};

// Fills in the rest of `launch` from its `gemm` and `plan`. It also launches the kernel for the
// norm scales, if one is needed.
cudaError_t PrepareWgmmaLaunch(const Queue& queue, WgmmaLaunch& launch);

// Launches a plan with FP8 inputs.
cudaError_t LaunchFp8Wgmma(const Queue& queue, const Gemm& gemm, const WgmmaPlan& plan);

}  // namespace nibble::cuda
