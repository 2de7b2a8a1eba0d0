#include "backend/cuda/profile.h"

#include "backend/cuda/fused_scratch.h"
#include "kernels/cuda/device/own_memory.h"
#include "kernels/cuda/weights/packing.h"

namespace nibble {
namespace {

size_t TiledBytes(const MatrixShape& shape) {
  return cuda::TiledMatrix::Of(cuda::TileFormatFor(shape), shape.rows, shape.columns).bytes();
}

size_t KernelBytes(const WeightSizes& weights) {
  return cuda::OwnMemoryOf(weights.has_column_order).total();
}

size_t FusedBytes(const ModelSpec& spec, const Limits& limits) {
  Allocator fused;
  if (FusedScratch::Suits(spec)) FusedScratch().Allocate(fused, spec, limits).IgnoreError();
  return fused.bytes;
}

}  // namespace

DeviceProfile GpuProfile(const BackendOptions& options) {
  return {.slots = 256,
          .max_batch_tokens = 4096,
          .memory_fraction = options.gpu_memory_fraction,
          .memory_flag = "--gpu-memory-fraction",
          .matrix_bytes = TiledBytes,
          .kernel_bytes = KernelBytes,
          .layer_bytes = FusedBytes,
          .warm_up_tokens = 512};
}

}  // namespace nibble
