#include "backend/cuda/profile.h"

#include <algorithm>
#include <bit>

#include "backend/cuda/fused_scratch.h"
#include "backend/step_sizes.h"
#include "kernels/cuda/device/own_memory.h"
#include "kernels/cuda/launch/gpu_limits.h"
#include "kernels/cuda/weights/packing.h"

namespace nibble {
namespace {

size_t TiledBytes(const MatrixShape& shape) {
  return cuda::TiledMatrix::Of(cuda::TileFormatFor(shape), shape.rows, shape.columns).bytes();
}

template <bool kFp8Activations>
size_t KernelBytes(const WeightSizes& weights) {
  return cuda::OwnMemoryOf(kFp8Activations || weights.has_column_order).total();
}

size_t FusedBytes(const ModelSpec& spec, const Limits& limits) {
  Allocator fused;
  if (FusedScratch::Suits(spec)) FusedScratch().Allocate(fused, spec, limits).IgnoreError();
  return fused.bytes;
}

// With FP8 inputs the grouped kernels need a scale for each pick, which may include a shared
// expert.
int LargeStepTokens(const ModelSpec& spec) {
  int top_k = 0;
  for (const LayerSpec& layer : spec.layers) {
    if (layer.mixture)
      top_k = std::max(top_k, layer.mixture->top_k + layer.feed_forward.has_value());
  }
  if (top_k == 0) return kLargeDenseStepTokens;
  const auto most = static_cast<int>(std::bit_floor<unsigned>(cuda::kMaxNormTokens / top_k));
  return std::min(kLargeMixtureStepTokens, most);
}

}  // namespace

DeviceProfile GpuProfile(const BackendOptions& options) {
  return {.slots = 256,
          .max_batch_tokens = kPacedStepTokens,
          .large_step_tokens = LargeStepTokens,
          .memory_fraction = options.gpu_memory_fraction,
          .memory_flag = "--gpu-memory-fraction",
          .matrix_bytes = TiledBytes,
          .kernel_bytes = options.fp8_activations ? KernelBytes<true> : KernelBytes<false>,
          .layer_bytes = FusedBytes,
          .warm_up_tokens = 512};
}

}  // namespace nibble
