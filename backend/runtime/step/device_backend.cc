#include "backend/runtime/step/device_backend.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace nibble {
namespace {

template <class T>
absl::Status Download(Device& device, std::span<T> from, std::span<T> to) {
  if (from.empty()) return absl::OkStatus();
  return device.Download(std::as_bytes(from), std::as_writable_bytes(to.first(from.size())));
}

template <class T>
absl::Status Upload(Device& device, std::span<T> from, std::span<T> to) {
  if (from.empty()) return absl::OkStatus();
  return device.Upload(std::as_bytes(from), std::as_writable_bytes(to.first(from.size())));
}

int SampleableTokens(const BackendOptions& options, const ModelSpec& spec) {
  return options.sampleable_tokens > 0 ? std::min(options.sampleable_tokens, spec.vocabulary_size)
                                       : spec.vocabulary_size;
}

}  // namespace

DeviceBackend::DeviceBackend(std::shared_ptr<Device> device, Workspace workspace, Model model,
                             std::unique_ptr<Tower> tower, Speculation speculation,
                             CacheLayout layout, const Limits& limits,
                             const BackendOptions& options)
    : device_(std::move(device)),
      workspace_(std::move(workspace)),
      model_(std::move(model)),
      tower_(std::move(tower)),
      speculation_(std::move(speculation)),
      limits_(limits),
      captures_graphs_(options.graphs),
      cache_(std::move(layout), model_.cache_scales),
      capacity_(cache_.layout().ToCapacity(limits, options.deterministic)),
      forward_(*device_, model_, tower_.get(), workspace_, cache_, limits_,
               speculation_.drafter ? speculation_.drafter->needs() : DrafterNeeds()),
      sampler_(*device_, workspace_, SampleableTokens(options, model_.spec),
               static_cast<float>(options.draft.acceptance)),
      speculator_(*device_, speculation_, workspace_, cache_, forward_, sampler_.sampleable()) {
  capacity_.draft_counts = speculation_.draft_counts;
  capacity_.drafts_are_fixed = options.draft.tokens > 0;
  EstimateCosts(model_.spec, capacity_);
  if (!tower_) return;
  capacity_.images = tower_->Capacity(capacity_.token_operations);
  model_.info.images = tower_->spec().format;
  model_.info.weight_bytes += tower_->weight_bytes();
}

DeviceBackend::~DeviceBackend() {
  // Outstanding steps still use the memory that is about to be freed.
  Fence& idle = *workspace_.staging[0].done;
  if (idle.Place().ok()) idle.Wait(absl::InfiniteFuture()).IgnoreError();
}

absl::Status DeviceBackend::SetCache(int pages, int max_context) {
  NIBBLE_CHECK(outstanding_ == 0 && max_context <= limits_.max_context);
  graphs_ = {};
  RETURN_IF_ERROR(cache_.Allocate(*device_, pages));
  if (speculation_.drafter) RETURN_IF_ERROR(speculation_.drafter->UseCache(*device_, cache_));
  capacity_.pages = pages;
  capacity_.max_context = max_context;
  checker_ = PlanChecker(capacity_, model_.spec.vocabulary_size);

  if (!captures_graphs_) return absl::OkStatus();
  const auto begin = [this](const StepShape& shape) { return speculator_.Begin(shape); };
  const auto rest = [this](const StepShape& shape) {
    RETURN_IF_ERROR(forward_.Run(shape));
    return SampleAndEnd(shape);
  };
  ASSIGN_OR_RETURN(graphs_, DecodeGraphs::Capture(*device_, capacity_, begin, rest));
  return absl::OkStatus();
}

std::optional<GpuMemory> DeviceBackend::gpu_memory() const {
  if (info().driver.empty()) return std::nullopt;
  const absl::StatusOr<MemoryInfo> memory = device_->memory();
  if (!memory.ok()) return std::nullopt;
  return GpuMemory{static_cast<int64_t>(memory->total_bytes - memory->free_bytes),
                   static_cast<int64_t>(memory->total_bytes)};
}

absl::Status DeviceBackend::Forward(const StepPlan& plan) {
  RETURN_IF_ERROR(failure_);
  if (outstanding_ == kMaxOutstanding) {
    return Invalid(kMaxOutstanding, " steps are outstanding already; wait for one first");
  }
  if (awaits_masks_) return Invalid("the step before awaits its masks");
  RETURN_IF_ERROR(checker_.Admit(plan));
  const int index = (oldest_ + outstanding_) % kMaxOutstanding;
  const absl::Status enqueued = Enqueue(plan, index);
  if (!enqueued.ok()) return Fail(enqueued);
  ++outstanding_;
  if (steps_[index].packing.masked()) awaits_masks_ = index;
  return absl::OkStatus();
}

absl::Status DeviceBackend::Sample(std::span<const RowMask> masks) {
  RETURN_IF_ERROR(failure_);
  if (!awaits_masks_) return Invalid("no step awaits masks");
  const int index = *awaits_masks_;
  RETURN_IF_ERROR(CheckMasks(masks, steps_[index].packing.MaskedDraftCounts(),
                             model_.spec.vocabulary_size, sampler_.sampleable()));
  awaits_masks_.reset();
  const absl::Status enqueued = EnqueueMasked(masks, steps_[index], workspace_.staging[index]);
  return enqueued.ok() ? enqueued : Fail(enqueued);
}

absl::StatusOr<std::optional<MaskedDrafts>> DeviceBackend::Drafts() {
  RETURN_IF_ERROR(failure_);
  if (!awaits_masks_) return Invalid("no step awaits masks");
  const Step& step = steps_[*awaits_masks_];
  const Staging& staging = workspace_.staging[*awaits_masks_];
  if (step.shape.width > 1) {
    const absl::StatusOr<bool> drafted = staging.drafted->Wait(absl::Now());
    if (!drafted.ok()) return Fail(drafted.status());
    if (!*drafted) return std::nullopt;
  }
  return step.packing.DraftsOf(Staged(step, staging).ids);
}

absl::StatusOr<bool> DeviceBackend::IdleUntilSample() {
  RETURN_IF_ERROR(failure_);
  if (!awaits_masks_) return Invalid("no step awaits masks");
  const absl::StatusOr<bool> idle = workspace_.staging[*awaits_masks_].done->Wait(absl::Now());
  if (!idle.ok()) return Fail(idle.status());
  return *idle;
}

absl::StatusOr<std::optional<StepResult>> DeviceBackend::Wait(absl::Time deadline) {
  RETURN_IF_ERROR(failure_);
  if (outstanding_ == 0) return Invalid("no step is outstanding");
  if (awaits_masks_ == oldest_) return Invalid("the step awaits its masks");
  const Step& step = steps_[oldest_];
  const Staging& staging = workspace_.staging[oldest_];
  const absl::StatusOr<bool> done = staging.done->Wait(deadline);
  if (!done.ok()) return Fail(done.status());
  if (!*done) return std::nullopt;
  oldest_ = (oldest_ + 1) % kMaxOutstanding;
  --outstanding_;
  StepResult result{step.packing.Unpack(Staged(step, staging), step.shape.width,
                                        speculator_.Guesses(step.shape), staging.scores.span()),
                    step.path};
  sampler_.ForceGuesses(result.rows);
  return result;
}

absl::Status DeviceBackend::Enqueue(const StepPlan& plan, int index) {
  Step& step = steps_[index];
  const Staging& staging = workspace_.staging[index];
  for (const SlotReset& reset : plan.resets) workspace_.slots.Reset(reset);
  if (plan.rows.empty()) {
    step = {.path = LinearPath::kQmm};
    RETURN_IF_ERROR(tower_->Run(*plan.tower, index));
    return staging.done->Place();
  }

  StepShape& shape = step.shape = StepShape::Of(plan, capacity_);
  const DecodeGraphs::Graph* graph = graphs_.Find(shape);
  if (graph != nullptr) shape = graph->shape;
  ASSIGN_OR_RETURN(const auto projection, LinearSpec::Create({shape.tokens, model_.projection}));
  step.path = device_->Compile(projection).path;

  const StepInputs staged = Staged(step, staging), inputs = workspace_.Inputs(shape);
  ASSIGN_OR_RETURN(
      const int page_entries,
      step.packing.Pack(plan, shape, capacity_, model_.spec.vocabulary_size,
                        tower_ ? tower_->spec().lookup_token : 0, workspace_.slots, staged));
  const bool masked = step.packing.masked();
  if (masked) {
    std::ranges::copy(staged.samples, staging.samples.data());
    for (SampleRow& row : staged.samples) row.slot = -1;
  }
  RETURN_IF_ERROR(Upload(*device_, staged.Uploaded(page_entries), workspace_.inputs.span()));

  if (graph == nullptr) {
    RETURN_IF_ERROR(speculator_.Begin(shape));
  } else if (graph->begin != nullptr) {
    RETURN_IF_ERROR(graph->begin->Replay());
  }
  if (masked && shape.width > 1) {
    RETURN_IF_ERROR(Download(*device_, inputs.ids, staged.ids));
    RETURN_IF_ERROR(staging.drafted->Place());
  }
  RETURN_IF_ERROR(graph != nullptr ? graph->rest->Replay() : forward_.Run(shape));
  if (plan.tower) RETURN_IF_ERROR(tower_->Run(*plan.tower, index));
  if (masked) return staging.done->Place();
  if (graph == nullptr) RETURN_IF_ERROR(SampleAndEnd(shape));
  return EnqueueResults(step, staging);
}

absl::Status DeviceBackend::EnqueueMasked(std::span<const RowMask> masks, Step& step,
                                          const Staging& staging) {
  const std::span<SampleRow> samples = staging.samples.first(step.shape.sampled);
  const std::span<uint32_t> words = step.packing.PackMasks(masks, MaskWords(workspace_.vocabulary),
                                                           samples, staging.masks.span());
  RETURN_IF_ERROR(Upload(*device_, samples, workspace_.Inputs(step.shape).samples));
  RETURN_IF_ERROR(Upload(*device_, words, workspace_.masks.span()));
  RETURN_IF_ERROR(speculator_.PlaceRows(step.shape));
  RETURN_IF_ERROR(SampleAndEnd(step.shape));
  return EnqueueResults(step, staging);
}

absl::Status DeviceBackend::EnqueueResults(const Step& step, const Staging& staging) {
  if (step.packing.scored()) {
    RETURN_IF_ERROR(Score(step.shape));
    RETURN_IF_ERROR(
        Download(*device_, workspace_.scores.first(step.shape.outputs), staging.scores.span()));
  }
  RETURN_IF_ERROR(
      Download(*device_, workspace_.Inputs(step.shape).Results(), Staged(step, staging).Results()));
  return staging.done->Place();
}

absl::Status DeviceBackend::SampleAndEnd(const StepShape& shape) {
  RETURN_IF_ERROR(sampler_.Sample(shape));
  return speculator_.End(shape);
}

absl::Status DeviceBackend::Score(const StepShape& shape) {
  for (int first = 0; first < shape.outputs; first += limits_.head_rows) {
    if (first > 0) RETURN_IF_ERROR(forward_.RunHead(shape, first));
    RETURN_IF_ERROR(
        sampler_.Score(shape, first, std::min(limits_.head_rows, shape.outputs - first)));
  }
  return absl::OkStatus();
}

StepInputs DeviceBackend::Staged(const Step& step, const Staging& staging) const {
  return StepInputs::In(staging.inputs.span(), step.shape, workspace_.tables);
}

// Marks the back end as failed for good. Part of a step may have run, so even a kernel's
// INVALID_ARGUMENT becomes INTERNAL: callers take the former for a plan that was refused whole.
absl::Status DeviceBackend::Fail(const absl::Status& cause) {
  failure_ = absl::IsInvalidArgument(cause) ? absl::InternalError(cause.message()) : cause;
  return failure_;
}

}  // namespace nibble
