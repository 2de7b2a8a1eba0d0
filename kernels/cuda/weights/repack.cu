// Each of these kernels is a grid-stride loop over plain C++ that the CPU runs too.
#include "kernels/cuda/arch/ptx.cuh"
#include "kernels/cuda/launch/launch.cuh"
#include "kernels/cuda/weights/repack.h"
#include "kernels/spec/quantize.h"

namespace nibble::cuda {
namespace {

__global__ void RandomKernel(MatrixSource::Random random, size_t count, Bf16* weights) {
  PdlWait();
  ForEachItem(count,
              [&](size_t i) { weights[i] = RandomWeight(random.seed, random.deviation, i); });
}

__global__ void QuantizeKernel(const __grid_constant__ StoredMatrix dense, size_t groups, bool nf4,
                               std::byte* codes, std::byte* scales, std::byte* biases) {
  PdlWait();
  ForEachItem(groups, [&](size_t group) {
    float weights[kQuantizeGroup];
    for (int i = 0; i < kQuantizeGroup; ++i) weights[i] = dense.Dense(group * kQuantizeGroup + i);
    std::byte* group_codes = codes + group * kQuantizeGroup / 2;
    if (nf4) {
      reinterpret_cast<float*>(scales)[group] = QuantizeNf4(weights, group_codes);
    } else {
      const AffineGroup affine = QuantizeAffine4(weights, group_codes);
      reinterpret_cast<Bf16*>(scales)[group] = affine.scale;
      reinterpret_cast<Bf16*>(biases)[group] = affine.bias;
    }
  });
}

// A warp takes a row.
__global__ void QuantizeRowsKernel(const __grid_constant__ StoredMatrix dense, bool nvfp4,
                                   std::byte* codes, std::byte* scales, float* factors) {
  PdlWait();
  const int columns = dense.shape.columns;
  ForEachItem(size_t{32} * dense.shape.rows, [&](size_t item) {
    const size_t row = item / 32, first = row * columns;
    uint32_t largest = 0;
    for (int i = LaneIndex(); i < columns; i += 32) {
      largest = max(largest, MagnitudeBits(dense.Dense(first + i)));
    }
    const float factor = RowFactor(__reduce_max_sync(kAllLanes, largest), nvfp4);
    if (LaneIndex() == 0) factors[row] = factor;
    for (size_t at = first + LaneIndex() * kQuantizeGroup; at < first + columns;
         at += 32 * kQuantizeGroup) {
      float weights[kQuantizeGroup];
      for (int i = 0; i < kQuantizeGroup; ++i) weights[i] = dense.Dense(at + i);
      nvfp4 ? QuantizeNvfp4(weights, factor, codes + at / 2, scales + at / 16)
            : QuantizeFp8(weights, factor, codes + at);
    }
  });
}

__global__ void PackKernel(const __grid_constant__ Packer packer, size_t count, std::byte* tiles) {
  PdlWait();
  ForEachItem(count, [&](size_t i) { reinterpret_cast<uint32_t*>(tiles)[i] = packer.Word(i); });
  if (!packer.target.has_factors()) return;
  // A warp takes a row.
  ForEachItem(size_t{32} * kSupertileRows * packer.target.row_supertiles(), [&](size_t item) {
    const int row = static_cast<int>(item / 32);
    const float factor = packer.Factor(row, LaneIndex(), 32);
    const bool has_nan = __any_sync(kAllLanes, isnan(factor));
    if (LaneIndex() == 0) {
      *reinterpret_cast<float*>(tiles + packer.FactorOffset(row)) = has_nan ? NAN : factor;
    }
  });
}

}  // namespace

cudaError_t LaunchRandomWeights(const Queue& queue, MatrixSource::Random random, size_t count,
                                Bf16* weights) {
  return Launch<RandomKernel>(queue, GridFor(queue, count), random, count, weights);
}

cudaError_t LaunchQuantize(const Queue& queue, const StoredMatrix& dense,
                           MatrixSource::Quantize quantize, std::byte* codes, std::byte* scales,
                           std::byte* biases) {
  const size_t groups =
      static_cast<size_t>(dense.shape.rows) * dense.shape.columns / kQuantizeGroup;
  return Launch<QuantizeKernel>(queue, GridFor(queue, groups), dense, groups,
                                quantize == MatrixSource::Quantize::kNf4, codes, scales, biases);
}

cudaError_t LaunchQuantizeRows(const Queue& queue, const StoredMatrix& dense, bool nvfp4,
                               std::byte* codes, std::byte* scales, float* factors) {
  return Launch<QuantizeRowsKernel>(queue, GridFor(queue, size_t{32} * dense.shape.rows), dense,
                                    nvfp4, codes, scales, factors);
}

cudaError_t LaunchPack(const Queue& queue, const Packer& packer, std::byte* tiles) {
  const size_t count = packer.target.factors_at / sizeof(uint32_t);
  return Launch<PackKernel>(queue, GridFor(queue, count), packer, count, tiles);
}

}  // namespace nibble::cuda
