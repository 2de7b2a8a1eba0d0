// The instantiations of the wgmma kernel for FP8 inputs.
#include <algorithm>

#include "kernels/cuda/matmul/sm90/kernel.cuh"

namespace nibble::cuda {
namespace {

template <int kGroups>
cudaError_t LaunchOf(const Queue& queue, const Gemm& gemm, const WgmmaPlan& plan) {
  constexpr int kIndex =
      std::ranges::find(kOwnKernelFormats, TileFormat{Scheme::kFp8, 8, kGroups}) -
      kOwnKernelFormats;
  using Tiles = WithFp8Inputs<OwnTiles<kIndex>>;
  return plan.token_tiles <= kLeanTokenTiles
             ? LaunchWgmma<Tiles, kLeanTokenTiles>(queue, gemm, plan)
             : LaunchWgmma<Tiles, kWholeSmTokenTiles>(queue, gemm, plan);
}

}  // namespace

cudaError_t LaunchFp8Wgmma(const Queue& queue, const Gemm& gemm, const WgmmaPlan& plan) {
  return gemm.matrix.format.groups == 0 ? LaunchOf<0>(queue, gemm, plan)
                                        : LaunchOf<1>(queue, gemm, plan);
}

}  // namespace nibble::cuda
