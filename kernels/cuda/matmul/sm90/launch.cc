#include "kernels/cuda/matmul/sm90/launch.h"

#include <array>

#include "kernels/cuda/matmul/norm_kernels.h"
#include "kernels/cuda/matmul/sm90/layout.h"

namespace nibble::cuda {
namespace {

template <size_t kRank>
struct Tensor {
  const void* data;
  CUtensorMapDataType type;
  std::array<uint64_t, kRank> sizes;
  std::array<uint64_t, kRank - 1> stride_bytes;
  std::array<uint32_t, kRank> box;
  CUtensorMapSwizzle swizzle;
};

template <size_t kRank>
cudaError_t Encode(const Tensor<kRank>& tensor, CUtensorMap& map) {
  // The driver's function is found through the runtime, so that the program starts on a host
  // without the driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (encode == nullptr) return cudaErrorSymbolNotFound;
  std::array<uint32_t, kRank> steps;
  steps.fill(1);
  const CUresult result = encode(
      &map, tensor.type, kRank, const_cast<void*>(tensor.data), tensor.sizes.data(),
      tensor.stride_bytes.data(), tensor.box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      tensor.swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t EncodeWeights(const Gemm& gemm, int index, uint32_t tiles, CUtensorMap& map) {
  const TiledMatrix& matrix = gemm.matrix;
  const Band& band = matrix.bands[index];
  const int end = index + 1 < matrix.band_count ? matrix.bands[index + 1].first_supertile
                                                : matrix.row_supertiles();
  const uint32_t half_bytes = band.supertile_bytes / 2, words = half_bytes / sizeof(uint64_t);
  const uint64_t halves = 2 * matrix.column_tiles(), supertile_rows = end - band.first_supertile;
  const uint64_t matrices = gemm.routes.routed == Routed::kGrouped ? gemm.routes.experts : 1;
  return Encode<4>({matrix.data + band.offset,
                    CU_TENSOR_MAP_DATA_TYPE_UINT64,
                    {words, halves, supertile_rows, matrices},
                    {half_bytes, halves * half_bytes, matrix.bytes()},
                    {words, 2 * tiles, kWorkSupertiles, 1},
                    CU_TENSOR_MAP_SWIZZLE_NONE},
                   map);
}

cudaError_t EncodeX(const Gemm& gemm, uint64_t columns, uint32_t lines, CUtensorMap& map) {
  const uint64_t rows = gemm.tokens;
  return Encode<2>({gemm.x,
                    CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                    {columns, rows},
                    {columns * sizeof(Bf16)},
                    {kTileColumns, lines},
                    CU_TENSOR_MAP_SWIZZLE_128B},
                   map);
}

NormScales NormScalesOf(const Gemm& gemm) {
  if (gemm.norm.squares == nullptr) return NormScales::kNone;
  if (gemm.x_rows() > kOwnNormTokens) return NormScales::kByEarlierKernel;
  return gemm.routes.routed == Routed::kNo ? NormScales::kByProducer : NormScales::kByConsumers;
}

}  // namespace

cudaError_t PrepareWgmmaLaunch(const Queue& queue, WgmmaLaunch& launch) {
  const Gemm& gemm = launch.gemm;
  const WgmmaPlan& plan = launch.plan;
  const bool grouped = gemm.routes.routed == Routed::kGrouped;
  const int tiles = StageTiles(plan.fp8);
  launch.x_pitch = CeilDiv(gemm.matrix.column_tiles(), tiles) * kTileColumns;
  launch.split_sums = static_cast<float4*>(queue.scratch);
  launch.arrivals = queue.arrivals;
  launch.earlier_scales = queue.norm_scales;
  launch.norm_scales = plan.fp8 ? NormScales::kByEarlierKernel : NormScalesOf(gemm);
  // Up to four token blocks of an unrouted product read a weight together, which counts as once.
  launch.rereads_weights =
      grouped ? gemm.tokens / gemm.routes.experts * 2 > plan.token_lines : plan.token_blocks > 4;
  launch.stores_lines = CanStoreLines(gemm.epilogue, gemm.matrix.rows, plan.size);
  for (int band = 0; band < gemm.matrix.band_count; ++band) {
    if (const cudaError_t error = EncodeWeights(gemm, band, tiles, launch.weights_maps[band]))
      return error;
  }
  launch.maps_runs = grouped && plan.size == BlockSize::kWholeSm &&
                     (!gemm.routes.x_by_token || gemm.routes.x_is_gathered);
  if (!grouped || launch.maps_runs) {
    const int lines = grouped ? kRunBoxLines : plan.token_lines / plan.cluster;
    if (const cudaError_t error = EncodeX(gemm, launch.x_pitch, lines, launch.x_map)) return error;
  }
  return launch.norm_scales == NormScales::kByEarlierKernel && !plan.fp8
             ? LaunchNormScales(queue, gemm)
             : cudaSuccess;
}

}  // namespace nibble::cuda
