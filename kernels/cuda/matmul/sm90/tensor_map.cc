#include "kernels/cuda/matmul/sm90/tensor_map.h"

#include <array>

#include "kernels/cuda/matmul/sm90/qmm_layout.h"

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
  // Through the runtime, so that the program starts on a host without the driver.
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

}  // namespace

cudaError_t MakeLineMap(const Bf16* data, uint64_t rows, uint64_t columns, int lines,
                        CUtensorMap& map) {
  return Encode<2>({data,
                    CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                    {columns, rows},
                    {columns * sizeof(Bf16)},
                    {64, static_cast<uint32_t>(lines)},
                    CU_TENSOR_MAP_SWIZZLE_128B},
                   map);
}

cudaError_t MakeQmmMaps(const Gemm& gemm, const GemmPlan& plan, QmmMaps& maps) {
  const TiledMatrix& matrix = gemm.matrix;
  const bool grouped = gemm.routes.routed == Routed::kGrouped;
  const uint32_t tile_bytes = matrix.format.tile_bytes(), words = tile_bytes / sizeof(uint64_t);
  const uint64_t tiles = matrix.column_tiles(), units = matrix.row_units();
  const uint64_t matrices = grouped ? gemm.routes.experts : 1;
  const cudaError_t error = Encode<4>({matrix.data,
                                       CU_TENSOR_MAP_DATA_TYPE_UINT64,
                                       {words, 2 * tiles, units, matrices},
                                       {tile_bytes, matrix.unit_offset(1, 0), matrix.bytes()},
                                       {words, 2, kQmmUnits, 1},
                                       CU_TENSOR_MAP_SWIZZLE_NONE},
                                      maps.weights);
  if (error != cudaSuccess || grouped) return error;
  return MakeLineMap(gemm.x, gemm.tokens, tiles * kTileColumns, plan.token_lines, maps.x);
}

}  // namespace nibble::cuda
