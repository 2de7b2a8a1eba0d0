#include "backend/runtime/step/device_backend.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace nibble {
namespace {

template <class T>
absl::Status Download(Device& device, std::span<T> from, const Array<T>& to) {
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
                             CacheLayout layout, const Limits& limits,
                             const BackendOptions& options)
    : device_(std::move(device)),
      workspace_(std::move(workspace)),
      model_(std::move(model)),
      limits_(limits),
      captures_graphs_(options.graphs),
      cache_(std::move(layout)),
      capacity_(cache_.layout().ToCapacity(limits, options.deterministic)),
      forward_(*device_, model_, workspace_, cache_, limits_),
      sampler_(*device_, workspace_, SampleableTokens(options, model_.spec), limits.slots) {
  EstimateCosts(model_.spec, capacity_);
}

DeviceBackend::~DeviceBackend() {
  // Outstanding steps still use the memory that is about to be freed.
  Fence& idle = *workspace_.staging[0].done;
  if (idle.Place().ok()) idle.Wait(absl::InfiniteFuture()).IgnoreError();
}

absl::Status DeviceBackend::SetCache(int pages, int max_context) {
  NIBBLE_CHECK(outstanding_ == 0 && max_context <= limits_.max_context);
  graphs_ = {};
  RETURN_IF_ERROR(cache_.Allocate(*device_, model_.spec, pages));
  capacity_.pages = pages;
  capacity_.max_context = max_context;
  checker_ = PlanChecker(capacity_, model_.spec.vocabulary_size);

  if (!captures_graphs_) return absl::OkStatus();
  const auto launches = [this](const StepShape& shape) {
    RETURN_IF_ERROR(forward_.Run(shape));
    return SampleAndScore(shape, /*scored=*/false);
  };
  ASSIGN_OR_RETURN(graphs_,
                   DecodeGraphs::Capture(*device_, limits_.slots, limits_.adapters, launches));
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
  const absl::Status enqueued = Enqueue(plan, steps_[index], workspace_.staging[index]);
  if (!enqueued.ok()) return Fail(enqueued);
  ++outstanding_;
  if (steps_[index].packing.masked_rows() > 0) awaits_masks_ = index;
  return absl::OkStatus();
}

absl::Status DeviceBackend::Sample(std::span<const RowMask> masks) {
  RETURN_IF_ERROR(failure_);
  if (!awaits_masks_) return Invalid("no step awaits masks");
  const int index = *awaits_masks_;
  RETURN_IF_ERROR(CheckMasks(masks, steps_[index].packing.masked_rows(),
                             model_.spec.vocabulary_size, sampler_.sampleable()));
  awaits_masks_.reset();
  const absl::Status enqueued = EnqueueMasked(masks, steps_[index], workspace_.staging[index]);
  return enqueued.ok() ? enqueued : Fail(enqueued);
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
  return StepResult{step.packing.Unpack(staging.chosen.span(), staging.scores.span()), step.path};
}

absl::Status DeviceBackend::Enqueue(const StepPlan& plan, Step& step, const Staging& staging) {
  for (const SlotReset& reset : plan.resets) workspace_.slots.Reset(reset);

  StepShape& shape = step.shape = StepShape::Of(plan, capacity_);
  const DecodeGraphs::Graph* graph = graphs_.Find(shape);
  if (graph != nullptr) shape = graph->shape;
  ASSIGN_OR_RETURN(const auto projection, LinearSpec::Create({shape.tokens, model_.projection}));
  step.path = device_->Compile(projection).path;

  const StepInputs staged = StepInputs::In(staging.inputs.span(), shape, workspace_.tables);
  TableShape used = workspace_.tables;
  ASSIGN_OR_RETURN(used.page_entries,
                   step.packing.Pack(plan, shape, capacity_, model_.spec.vocabulary_size,
                                     workspace_.slots, staged));
  const bool masked = step.packing.masked_rows() > 0;
  if (masked) {
    std::ranges::copy(staged.samples, staging.samples.data());
    for (SampleRow& row : staged.samples) row.slot = -1;
  }
  const size_t bytes = StepInputs::Bytes(shape, used);
  RETURN_IF_ERROR(device_->Upload(staging.inputs.first(bytes), workspace_.inputs.first(bytes)));

  RETURN_IF_ERROR(graph != nullptr ? graph->recording->Replay() : forward_.Run(shape));
  if (masked) return staging.done->Place();
  if (graph == nullptr) {
    RETURN_IF_ERROR(SampleAndScore(shape, step.packing.scored()));
  } else if (step.packing.scored()) {
    RETURN_IF_ERROR(sampler_.Score(shape, 0, shape.outputs));
  }
  return EnqueueResults(step, staging);
}

absl::Status DeviceBackend::EnqueueMasked(std::span<const RowMask> masks, Step& step,
                                          const Staging& staging) {
  const std::span<SampleRow> samples = staging.samples.first(step.shape.sampled);
  const std::span<uint32_t> words = step.packing.PackMasks(masks, samples, staging.masks.span());
  RETURN_IF_ERROR(Upload(*device_, samples, workspace_.Inputs(step.shape).samples));
  RETURN_IF_ERROR(Upload(*device_, words, workspace_.masks.span()));
  RETURN_IF_ERROR(SampleAndScore(step.shape, step.packing.scored()));
  return EnqueueResults(step, staging);
}

absl::Status DeviceBackend::EnqueueResults(const Step& step, const Staging& staging) {
  const std::span<int32_t> chosen = workspace_.Inputs(step.shape).chosen;
  if (!chosen.empty()) RETURN_IF_ERROR(Download(*device_, chosen, staging.chosen));
  if (step.packing.scored()) {
    RETURN_IF_ERROR(Download(*device_, workspace_.scores.first(chosen.size()), staging.scores));
  }
  return staging.done->Place();
}

absl::Status DeviceBackend::SampleAndScore(const StepShape& shape, bool scored) {
  RETURN_IF_ERROR(sampler_.Sample(shape));
  for (int first = 0; scored && first < shape.outputs; first += limits_.head_rows) {
    if (first > 0) RETURN_IF_ERROR(forward_.RunHead(shape, first));
    RETURN_IF_ERROR(
        sampler_.Score(shape, first, std::min(limits_.head_rows, shape.outputs - first)));
  }
  return absl::OkStatus();
}

// Marks the back end as failed for good. Part of a step may have run, so even a kernel's
// INVALID_ARGUMENT becomes INTERNAL: callers take the former for a plan that was refused whole.
absl::Status DeviceBackend::Fail(const absl::Status& cause) {
  failure_ = absl::IsInvalidArgument(cause) ? absl::InternalError(cause.message()) : cause;
  return failure_;
}

}  // namespace nibble
