#include "backend/runtime/startup/start.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "backend/checkpoint/checkpoint.h"
#include "backend/runtime/startup/expert_switch.h"
#include "backend/runtime/startup/own_rows.h"
#include "backend/runtime/startup/route_spread.h"
#include "backend/runtime/startup/sizing.h"
#include "backend/runtime/startup/tower_choice.h"
#include "backend/runtime/step/device_backend.h"
#include "base/format_bytes.h"

namespace nibble {
namespace {

// Runs a prompt and a decode step on a cache that is just big enough, and captures the graphs. The
// driver has then allocated what it allocates on first use, so the real cache can take the rest. It
// also catches weights that spoil every token.
absl::Status WarmUp(DeviceBackend& backend, const Limits& limits, int wanted_tokens) {
  const int tokens = std::min({wanted_tokens, limits.max_batch_tokens, limits.max_context - 1});
  const OwnRows own(backend.capacity(), tokens, /*decode_steps=*/1);
  RETURN_IF_ERROR(backend.SetCache(own.pages_per_slot(), tokens + 1));
  RETURN_IF_ERROR(backend.Forward(
      {.resets = {SlotReset{}}, .rows = {own.Prompt(0, std::vector<TokenId>(tokens))}}));
  RETURN_IF_ERROR(backend.Forward({.rows = {own.Decode(0, 0)}}));
  bool non_finite = false;
  for (int step = 0; step < 2; ++step) {
    ASSIGN_OR_RETURN(const std::optional<StepResult> result, backend.Wait(absl::InfiniteFuture()));
    non_finite |= result.has_value() && result->rows[0].non_finite_logits;
  }
  if (!non_finite) return absl::OkStatus();
  return Invalid(
      "the model's logits are not finite, so its weights hold NaN or infinity, or overflow. "
      "Download or convert the checkpoint again");
}

void LogFp8(const Model& model, const BackendOptions& options) {
  if (options.kv_cache_type == KvFormat::kFp8) {
    const auto scaled = std::ranges::count_if(
        model.cache_scales, [](const Array<float>& scales) { return scales.size() > 0; });
    spdlog::info("The KV cache is in FP8, with {}",
                 scaled == 0 ? "scales of 1"
                             : absl::StrCat("the checkpoint's scales in ", scaled, " of ",
                                            model.cache_scales.size(), " layers"));
  }
  if (!options.fp8_activations) return;
  if (std::ranges::count(model.info.weight_formats, "fp8") > 0) {
    spdlog::info("Steps of 64 tokens or more round the inputs of FP8 weights to FP8");
  } else {
    spdlog::warn(
        "--activations fp8 has no effect, because the model has no FP8 weights with a scale for "
        "each row, tensor or block; use such a checkpoint, or a 16-bit one with --quantize fp8");
  }
}

void LogSizes(const Backend& backend, const ModelSpec& spec, const BackendOptions& options) {
  const BackendInfo& info = backend.info();
  const Capacity& capacity = backend.capacity();
  spdlog::info("Loaded {} of {} weights ({})", FormatBytes(info.weight_bytes), info.architecture,
               absl::StrJoin(info.weight_formats, ", "));
  if (!capacity.draft_counts.empty()) {
    spdlog::info("Speculative decoding drafts {}{} tokens a step with {}",
                 capacity.drafts_are_fixed ? "" : "up to ", capacity.draft_counts.back(),
                 info.drafter);
  }
  spdlog::info("Workspaces and graphs take {}", FormatBytes(info.workspace_bytes));
  spdlog::info("The KV cache holds {} tokens in {}; up to {} sequences run, with {} tokens a step",
               capacity.CacheTokens(), FormatBytes(info.cache_bytes), capacity.slots,
               capacity.max_batch_tokens);
  if (capacity.state_pages > 0) {
    const int64_t state_bytes = info.cache_bytes / capacity.pages * capacity.state_pages;
    spdlog::info(
        "A recurrent state takes {} of the cache, for each running sequence and each snapshot; "
        "there is room for {} short sequences",
        FormatBytes(state_bytes), capacity.pages / capacity.PagesOfSequence(1));
  }
  if (const std::optional<GpuMemory> memory = backend.gpu_memory()) {
    spdlog::info("That leaves {} of the GPU's {} free; its driver is for {}",
                 FormatBytes(memory->total_bytes - memory->used_bytes),
                 FormatBytes(memory->total_bytes), info.driver);
  }
  if (capacity.max_context > capacity.CacheTokens()) {
    spdlog::info("Sliding-window layers keep only their window, so one sequence may have {} tokens",
                 capacity.max_context);
  }
  if (options.max_context == 0 && capacity.max_context < spec.max_context) {
    const bool drafter_takes_room = info.drafter != "none" && info.drafter != "lookup";
    spdlog::warn(
        "The context is limited to the {} tokens that the KV cache holds, though the model allows "
        "{}; --kv-cache-tokens sets the cache's size{}",
        capacity.max_context, spec.max_context,
        drafter_takes_room ? ", and --draft none leaves it more room" : "");
  }
}

void LogImages(const absl::StatusOr<ImageFormat>& images) {
  if (images.ok()) {
    spdlog::info("The vision tower takes images of up to {} tokens", images->max_tokens());
  } else if (!absl::IsNotFound(images.status())) {
    spdlog::warn("Images will be refused: {}", std::string(images.status().message()));
  }
}

// The optional parts that a start has tried to load, which another start can do without.
struct Attempt {
  std::string drafter = "none";
  bool has_tower = false;
  absl::Status tower_failure;  // If this is set, it is why the start leaves the tower out.
};

absl::StatusOr<std::unique_ptr<Backend>> Start(const std::shared_ptr<Device>& device,
                                               const DeviceProfile& profile,
                                               const BackendOptions& options, Attempt& attempt) {
  const std::unique_ptr<Checkpoint> checkpoint = OpenCheckpoint(options.folder);
  ASSIGN_OR_RETURN(const ModelSpec spec, LoadModelSpec(*checkpoint));
  ASSIGN_OR_RETURN(const std::unique_ptr<Weights> weights,
                   ChooseWeights(*checkpoint, spec, options.random_weights, options.quantize));
  ASSIGN_OR_RETURN(const AdapterSet adapters, AdapterSet::Open(options, spec));
  for (const Adapter& adapter : adapters.fixed) {
    if (!adapter.warning().empty()) spdlog::warn("{}", adapter.warning());
  }
  ASSIGN_OR_RETURN(const MemoryInfo before, device->memory());

  // Whatever can be known not to fit is refused before the slow part.
  ASSIGN_OR_RETURN(const WeightSizes sizes,
                   MeasureWeights(spec, *weights, adapters, profile.matrix_bytes));
  const auto sizing_with = [&](const DraftChoice& choice) {
    return Sizing(options, profile, spec, choice, device->name(), device->page_tokens(), before);
  };
  const auto context_with = [&](const DraftChoice& choice) -> absl::StatusOr<int> {
    ASSIGN_OR_RETURN(const MemoryPlan plan, sizing_with(choice).PlanMemory(sizes, adapters));
    return plan.context;
  };
  ASSIGN_OR_RETURN(const DraftChoice draft,
                   DraftChoice::Make(options, {*checkpoint, spec, *weights}, context_with));
  attempt.drafter = draft.name();
  const Sizing sizing = sizing_with(draft);
  const auto plan_with = [&](const TowerSizes& added) {
    return sizing.PlanMemory(sizes, adapters, added);
  };
  ASSIGN_OR_RETURN(MemoryPlan plan, plan_with({}));
  const auto load_tower = [&]() -> absl::StatusOr<std::unique_ptr<Tower>> {
    RETURN_IF_ERROR(attempt.tower_failure);
    ASSIGN_OR_RETURN(const TowerChoice choice,
                     ChooseTower(options, profile, *checkpoint, spec, plan_with));
    ASSIGN_OR_RETURN(std::unique_ptr<Tower> loaded, Tower::Load(*device, choice.source));
    plan = choice.plan;
    return loaded;
  };
  absl::StatusOr<std::unique_ptr<Tower>> tower = load_tower();
  attempt.has_tower = tower.ok();
  const Limits& limits = plan.limits;
  absl::StatusOr<Workspace> workspace = Workspace::Create(*device, spec, limits, draft.needs());
  RETURN_IF_ERROR(sizing.Explain(workspace.status()));

  absl::StatusOr<Model> model =
      LoadModel(spec, *weights, adapters, *device, limits, profile.build_layers);
  RETURN_IF_ERROR(weights->CheckUnchanged());
  for (const Adapter& adapter : adapters.fixed) RETURN_IF_ERROR(adapter.CheckUnchanged());
  RETURN_IF_ERROR(sizing.Explain(model.status()));
  LogFp8(*model, options);
  if (!tower.ok()) model->info.images = tower.status();
  // The back end keeps these alive.
  const ExpertBanks* last_experts = model->experts.empty() ? nullptr : model->experts.back().get();
  const std::span<const int32_t> last_routes = workspace->scratch.selected.span();
  absl::StatusOr<Speculation> speculation =
      draft.Load(*device, *model, *weights, limits, profile.build_layers);
  RETURN_IF_ERROR(weights->CheckUnchanged());
  RETURN_IF_ERROR(sizing.Explain(speculation.status()));
  if (profile.wrap_drafter) {
    speculation->drafter = profile.wrap_drafter(std::move(speculation->drafter));
  }
  RETURN_IF_ERROR(sizing.Explain(ChooseExpertKernels(
      *device, workspace->scratch, limits.max_batch_tokens, model->experts, options.grouped_from)));
  auto backend = std::make_unique<DeviceBackend>(
      device, *std::move(workspace), *std::move(model), tower.ok() ? *std::move(tower) : nullptr,
      *std::move(speculation), sizing.layout(), limits, options);
  RETURN_IF_ERROR(sizing.Explain(WarmUp(*backend, limits, profile.warm_up_tokens)));

  // The cache gets what is left after the larger of two figures. Only a measurement shows what a
  // GPU's driver took for kernels and graphs. Only the plan counts host memory that is still
  // untouched.
  ASSIGN_OR_RETURN(const MemoryInfo after, device->memory());
  const size_t free_without_cache =
      after.free_bytes + backend->capacity().pages * sizing.page_bytes();
  const size_t measured_bytes = before.free_bytes - std::min(before.free_bytes, free_without_cache);
  const size_t counted_bytes = backend->info().weight_bytes + plan.workspace_bytes;
  const size_t used_bytes = std::max(measured_bytes, counted_bytes);
  ASSIGN_OR_RETURN(const CacheSize cache, sizing.ChooseCache(limits, used_bytes));
  RETURN_IF_ERROR(sizing.Explain(backend->SetCache(cache.pages, cache.max_context)));
  BackendInfo& info = backend->mutable_info();
  info.driver = profile.driver;
  // On a host, other processes count in what was measured.
  info.workspace_bytes =
      static_cast<int64_t>(info.driver.empty() ? counted_bytes : used_bytes) - info.weight_bytes;
  info.cache_bytes = static_cast<int64_t>(cache.pages * sizing.page_bytes());
  LogSizes(*backend, spec, options);
  LogImages(info.images);
  if (!info.images.ok()) info.images = WithoutFolders(info.images.status(), options);
  if (adapters.places > 0) {
    spdlog::info("The weights include {} for {} adapters from --lora-dir, of rank {} at most",
                 FormatBytes(adapters.place_bytes()), adapters.places, options.place_rank);
  }
  if (options.random_weights && last_experts != nullptr) {
    RETURN_IF_ERROR(
        LogRouteSpread(*backend, *device, *last_experts, last_routes, profile.warm_up_tokens));
  }
  return backend;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> StartBackend(std::unique_ptr<Device> owned_device,
                                                      const DeviceProfile& profile,
                                                      const BackendOptions& options) {
  // Shared, so that it outlives its arrays whether or not the back end comes to exist.
  const std::shared_ptr<Device> device = std::move(owned_device);
  Attempt attempt;
  absl::StatusOr<std::unique_ptr<Backend>> backend = Start(device, profile, options, attempt);
  if (absl::IsResourceExhausted(backend.status()) && attempt.has_tower) {
    attempt.tower_failure = InContext("the vision tower does not fit", backend.status());
    backend = Start(device, profile, options, attempt);
  }
  if (!absl::IsResourceExhausted(backend.status()) || attempt.drafter == "none" ||
      !DraftChoice::IsOptional(options.draft)) {
    return backend;
  }
  // No plan knows what the driver takes for a drafter's graphs.
  spdlog::warn("--draft auto starts again without {}: {}", attempt.drafter,
               std::string(backend.status().message()));
  BackendOptions without = options;
  without.draft = {};
  return Start(device, profile, without, attempt);
}

}  // namespace nibble
