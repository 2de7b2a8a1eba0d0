#include "backend/open/estimate.h"

#include <functional>

#include "backend/checkpoint/checkpoint.h"
#include "backend/cpu/load.h"
#include "backend/cuda/profile.h"
#include "backend/model/drafters/drafter_spec.h"
#include "backend/runtime/blocks/model.h"
#include "backend/runtime/startup/sizing.h"
#include "backend/runtime/startup/tower_choice.h"
#include "kernels/cpu/open.h"
#include "kernels/cuda/attention/cache_layout.h"
#include "kernels/cuda/device/open.h"

namespace nibble {

absl::StatusOr<ModelSpec> CheckConfigs(const BackendOptions& options) {
  const std::unique_ptr<Checkpoint> checkpoint = OpenCheckpoint(options.folder);
  ASSIGN_OR_RETURN(ModelSpec spec, LoadModelSpec(*checkpoint));
  if (!options.random_weights) RETURN_IF_ERROR(checkpoint->CheckQuantization());
  RETURN_IF_ERROR(CheckCacheFormat(spec, options.kv_cache_type));
  RETURN_IF_ERROR(AdapterSet::Open(options, spec).status());
  if (options.draft.source == DraftOptions::Source::kFolder) {
    const std::unique_ptr<Checkpoint> drafter = OpenCheckpoint(options.draft.folder);
    ASSIGN_OR_RETURN(const JsonNode config, drafter->Config());
    if (!options.random_weights) RETURN_IF_ERROR(drafter->CheckQuantization());
    ASSIGN_OR_RETURN(const DrafterSpec drafter_spec, ReadDrafterSpec(config, spec));
    RETURN_IF_ERROR(CheckCacheFormat(drafter_spec.decoder, options.kv_cache_type));
  }
  return spec;
}

absl::StatusOr<ModelEstimate> EstimateModel(const BackendOptions& options, bool headers_only) {
  const std::unique_ptr<Checkpoint> checkpoint = OpenCheckpoint(options.folder, headers_only);
  ASSIGN_OR_RETURN(const ModelSpec spec, LoadModelSpec(*checkpoint));
  // Random weights would run whatever the format, but the verdict is about the checkpoint.
  RETURN_IF_ERROR(checkpoint->CheckQuantization());
  ASSIGN_OR_RETURN(const std::unique_ptr<Weights> weights,
                   ChooseWeights(*checkpoint, spec, options.random_weights, options.quantize));
  ASSIGN_OR_RETURN(const AdapterSet adapters, AdapterSet::Open(options, spec));
  RETURN_IF_ERROR(CacheScalesOf(spec, *weights, options.kv_cache_type).status());
  const bool on_gpu = options.device != "cpu";
  RETURN_IF_ERROR(on_gpu ? CheckCudaOptions({.deterministic = options.deterministic,
                                             .limits = options.gpu_limits,
                                             .fp8_activations = options.fp8_activations})
                         : CheckCpuOptions(options));

  // On a device without bounds, the limits are those that the flags ask for.
  constexpr size_t kAmple = size_t{1} << 50;
  DeviceProfile profile = on_gpu ? GpuProfile(options) : CpuProfile();
  profile.max_cache_bytes = kAmple;
  profile.large_step_tokens = nullptr;  // A start takes large steps only with memory to spare.
  ASSIGN_OR_RETURN(const WeightSizes sizes,
                   MeasureWeights(spec, *weights, adapters, profile.matrix_bytes));
  const auto plan_with = [&](const DraftChoice& choice, const TowerSizes& tower) {
    return Sizing(options, profile, spec, choice, "the device",
                  on_gpu ? cuda::kPageTokens : cpu::kPageTokens, {kAmple, kAmple})
        .PlanMemory(sizes, adapters, tower);
  };
  const auto context_with = [&](const DraftChoice& choice) -> absl::StatusOr<int> {
    ASSIGN_OR_RETURN(const MemoryPlan plan, plan_with(choice, {}));
    return plan.context;
  };
  ASSIGN_OR_RETURN(
      const DraftChoice draft,
      DraftChoice::Make(options, {*checkpoint, spec, *weights, headers_only}, context_with));
  const absl::StatusOr<TowerChoice> tower = ChooseTower(
      options, profile, *checkpoint, spec, std::bind_front(plan_with, std::cref(draft)));
  ASSIGN_OR_RETURN(const MemoryPlan plan, tower.ok() ? tower->plan : plan_with(draft, {}));
  return ModelEstimate{.architecture = spec.architecture,
                       .weight_formats = plan.weights.formats,
                       .drafter = draft.name(),
                       .images = WithoutFolders(tower.status(), options),
                       .on_gpu = on_gpu,
                       .context = plan.limits.max_context,
                       .weight_bytes = plan.weights.bytes,
                       .workspace_bytes = plan.workspace_bytes + plan.device_scratch_bytes,
                       .cache_bytes = plan.sequence_bytes};
}

}  // namespace nibble
