#include "backend/survey.h"

#include "backend/checkpoint/quantization_config.h"
#include "backend/cuda/fused_scratch.h"
#include "backend/runtime/blocks/low_ranks.h"
#include "backend/runtime/startup/sizing.h"
#include "backend/runtime/step/workspace.h"
#include "kernels/cuda/attention/cache_layout.h"
#include "kernels/cuda/launch/gpu_limits.h"
#include "kernels/cuda/weights/packing.h"

namespace nibble {
namespace {

size_t GpuBytes(const MatrixShape& shape) {
  return cuda::TiledMatrix{nullptr, cuda::TileFormatFor(shape), shape.rows, shape.columns}.bytes();
}

size_t WorkspaceBytes(const ModelSpec& spec, const Limits& limits,
                      std::span<const Adapter> adapters, bool on_gpu) {
  size_t bytes = Workspace::DeviceBytes(spec, limits) +
                 sizeof(float) * LowRanks::WorkspaceFloats(adapters, limits.max_batch_tokens);
  if (std::ranges::any_of(adapters, [](const Adapter& adapter) {
        return adapter.Saved(MatrixSpec::Role::kHead).has_value();
      })) {
    bytes += sizeof(float) * limits.head_rows * spec.vocabulary_size;
  }
  if (!on_gpu) return bytes;
  Allocator fused;
  FusedScratch().Allocate(fused, spec, limits).IgnoreError();
  return bytes + fused.bytes + cuda::kScratchBytes + cuda::kMailboxBytes + cuda::kPaddingBytes;
}

}  // namespace

absl::StatusOr<ModelSpec> CheckConfigs(const BackendOptions& options) {
  ASSIGN_OR_RETURN(ModelSpec spec, LoadModelSpec(options.folder));
  if (!options.random_weights) RETURN_IF_ERROR(LoadConventions(options.folder).status());
  RETURN_IF_ERROR(OpenAdapters(options.adapters, spec).status());
  return spec;
}

absl::StatusOr<Survey> SurveyModel(const BackendOptions& options, bool headers_only) {
  ASSIGN_OR_RETURN(const ModelSpec spec, LoadModelSpec(options.folder));
  // Random weights would run whatever the format, but the verdict is about the checkpoint.
  RETURN_IF_ERROR(LoadConventions(options.folder).status());
  ASSIGN_OR_RETURN(const std::unique_ptr<Weights> weights,
                   options.random_weights
                       ? RandomWeights(spec, options.quantize)
                       : OpenWeights(options.folder, spec, options.quantize, headers_only));
  ASSIGN_OR_RETURN(const std::vector<Adapter> adapters, OpenAdapters(options.adapters, spec));
  const bool on_gpu = options.device != "cpu";
  ASSIGN_OR_RETURN(const WeightSizes sizes,
                   MeasureWeights(spec, *weights, adapters, on_gpu ? GpuBytes : LeastBytes));

  // On a device without bounds, the limits are those that the flags ask for.
  const DeviceProfile profile = on_gpu ? DeviceProfile{kGpuSlots, kGpuBatchTokens}
                                       : DeviceProfile{kCpuSlots, kCpuBatchTokens};
  constexpr size_t kAmple = size_t{1} << 50;
  const Sizing sizing(options, profile, spec, "the device", cuda::kPageTokens, {kAmple, kAmple});
  ASSIGN_OR_RETURN(const Limits limits, sizing.ChooseLimits(sizes.bytes));
  return Survey{.architecture = spec.architecture,
                .weight_formats = sizes.formats,
                .on_gpu = on_gpu,
                .context = limits.max_context,
                .weight_bytes = sizes.bytes,
                .workspace_bytes = WorkspaceBytes(spec, limits, adapters, on_gpu),
                .cache_bytes = sizing.SequenceBytes(limits)};
}

}  // namespace nibble
