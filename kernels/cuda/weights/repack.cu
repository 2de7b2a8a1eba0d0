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

__global__ void PackKernel(const __grid_constant__ Packer packer, size_t count, uint32_t* words) {
  PdlWait();
  ForEachItem(count, [&](size_t i) { words[i] = packer.Word(i); });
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

cudaError_t LaunchPack(const Queue& queue, const Packer& packer, std::byte* tiles) {
  const size_t count = packer.target.bytes() / sizeof(uint32_t);
  return Launch<PackKernel>(queue, GridFor(queue, count), packer, count,
                            reinterpret_cast<uint32_t*>(tiles));
}

}  // namespace nibble::cuda
