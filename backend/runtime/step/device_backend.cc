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

}  // namespace

DeviceBackend::DeviceBackend(std::shared_ptr<Device> device, Workspace workspace, Model model,
                             CacheLayout layout, const Limits& limits,
                             const BackendOptions& options)
    : device_(std::move(device)),
      workspace_(std::move(workspace)),
      model_(std::move(model)),
      layout_(std::move(layout)),
      limits_(limits),
      sampleable_tokens_(options.sampleable_tokens > 0
                             ? std::min(options.sampleable_tokens, model_.spec.vocabulary_size)
                             : model_.spec.vocabulary_size),
      record_(options.graphs),
      capacity_(layout_.ToCapacity(limits, options.deterministic)) {
  EstimateCosts(model_.spec, capacity_);
}

DeviceBackend::~DeviceBackend() {
  // Outstanding steps still use the memory that is about to be freed.
  Fence& idle = *workspace_.staging[0].done;
  if (idle.Place().ok()) idle.Wait(absl::InfiniteFuture()).IgnoreError();
}

absl::Status DeviceBackend::SetCache(int pages, int max_context) {
  NIBBLE_CHECK(outstanding_ == 0 && max_context <= limits_.max_context);
  buckets_.clear();
  caches_.assign(layout_.layers.size(), {});
  slabs_ = {};  // The old and the new need not fit together.
  const size_t slab_elements = layout_.token_elements * capacity_.page_tokens * pages;
  ASSIGN_OR_RETURN(slabs_, device_->Allocate<Bf16>(slab_elements * layout_.slabs));
  for (size_t layer = 0; layer < layout_.layers.size(); ++layer) {
    if (!layout_.layers[layer]) continue;
    const AttentionLayerSpec& attention = model_.spec.layers[layer].attention;
    const auto [group, slab] = *layout_.layers[layer];
    const CacheShape shape{pages * layout_.groups[group].page_scale, capacity_.page_tokens,
                           attention.kv_heads, attention.head_dim};
    RETURN_IF_ERROR(shape.Validate());
    caches_[layer] = {
        shape, std::as_writable_bytes(slabs_.span().subspan(slab * slab_elements, slab_elements))};
  }
  capacity_.pages = pages;
  capacity_.max_context = max_context;
  checker_ = PlanChecker(capacity_, model_.spec.vocabulary_size);

  if (!record_) return absl::OkStatus();
  const auto record = [this](const StepShape& shape) {
    return device_->Record([this, shape] {
      RETURN_IF_ERROR(RunToLogits(shape));
      return RunFromLogits(shape, /*scored=*/false);
    });
  };
  for (const int rows : DecodeBuckets(limits_.slots)) {
    const StepShape shape = StepShape::DecodeOnly(rows);
    Bucket& bucket = buckets_.emplace_back(Bucket{rows});
    ASSIGN_OR_RETURN(bucket.recording, record(shape));
    if (limits_.adapters == 0) continue;
    ASSIGN_OR_RETURN(bucket.with_adapters, record(shape.WithAdapters(limits_.adapters)));
  }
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
                             model_.spec.vocabulary_size, sampleable_tokens_));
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
  Recording* recording = nullptr;
  if (shape.decode_only && record_) {
    const Bucket& bucket = *std::ranges::lower_bound(buckets_, shape.rows, {}, &Bucket::rows);
    const bool adapted = shape.adapter_groups > 0;
    shape = StepShape::DecodeOnly(bucket.rows).WithAdapters(adapted ? limits_.adapters : 0);
    recording = (adapted ? bucket.with_adapters : bucket.recording).get();
  }
  ASSIGN_OR_RETURN(const auto projection, LinearSpec::Create({shape.tokens, model_.projection}));
  step.path = device_->Compile(projection).path;

  const StepInputs staged = InputsIn(staging.inputs, shape);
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

  RETURN_IF_ERROR(recording ? recording->Replay() : RunToLogits(shape));
  if (masked) return staging.done->Place();
  if (recording == nullptr) {
    RETURN_IF_ERROR(RunFromLogits(shape, step.packing.scored()));
  } else if (step.packing.scored()) {
    RETURN_IF_ERROR(Score(InputsIn(workspace_.inputs, shape), 0, shape.outputs));
  }
  return EnqueueResults(step, staging);
}

absl::Status DeviceBackend::EnqueueMasked(std::span<const RowMask> masks, Step& step,
                                          const Staging& staging) {
  const std::span<SampleRow> samples = staging.samples.first(step.shape.sampled);
  const std::span<uint32_t> words = step.packing.PackMasks(masks, samples, staging.masks.span());
  RETURN_IF_ERROR(Upload(*device_, samples, InputsIn(workspace_.inputs, step.shape).samples));
  RETURN_IF_ERROR(Upload(*device_, words, workspace_.masks.span()));
  RETURN_IF_ERROR(RunFromLogits(step.shape, step.packing.scored()));
  return EnqueueResults(step, staging);
}

absl::Status DeviceBackend::EnqueueResults(const Step& step, const Staging& staging) {
  const std::span<int32_t> chosen = InputsIn(workspace_.inputs, step.shape).chosen;
  if (!chosen.empty()) RETURN_IF_ERROR(Download(*device_, chosen, staging.chosen));
  if (step.packing.scored()) {
    RETURN_IF_ERROR(Download(*device_, workspace_.scores.first(chosen.size()), staging.scores));
  }
  return staging.done->Place();
}

absl::Status DeviceBackend::RunToLogits(const StepShape& shape) {
  const Pass pass = PassOf(shape);
  for (const std::unique_ptr<Block>& block :
       std::span(model_.blocks).first(model_.blocks.size() - 1)) {
    RETURN_IF_ERROR(block->Run(pass));
  }
  if (shape.outputs == 0) return absl::OkStatus();
  if (EndsGathered(shape)) return RunGathered(shape, pass);
  RETURN_IF_ERROR(model_.blocks.back()->Run(pass));
  return RunHead(shape, 0);
}

// A layer's own inputs are listed by the tokens' places in the whole step.
bool DeviceBackend::EndsGathered(const StepShape& shape) const {
  return shape.outputs < shape.tokens && shape.outputs <= limits_.head_rows &&
         !model_.spec.layers.back().input;
}

absl::Status DeviceBackend::RunGathered(const StepShape& shape, const Pass& whole) {
  const int width = model_.spec.hidden_size;
  const StepInputs inputs = InputsIn(workspace_.inputs, shape);
  const Pass pass{.device = *device_,
                  .tokens = shape.outputs,
                  .residual = workspace_.gathered.first(static_cast<size_t>(shape.outputs) * width),
                  .scratch = workspace_.scratch,
                  .adapter_groups = inputs.output_groups,
                  .adapters = inputs.output_adapters,
                  .gathered = true};
  RETURN_IF_ERROR(Execute(*device_, GatherParams{shape.tokens, shape.outputs, width},
                          GatherBuffers{whole.residual, inputs.sources, pass.residual}));
  RETURN_IF_ERROR(model_.blocks.back()->Run(pass));
  return model_.head->Run(pass, {.rows = shape.outputs, .logits = Logits(shape.outputs)});
}

absl::Status DeviceBackend::RunFromLogits(const StepShape& shape, bool scored) {
  const StepInputs inputs = InputsIn(workspace_.inputs, shape);
  if (shape.sampled > 0) RETURN_IF_ERROR(RunSampler(inputs));
  // Samples are the first outputs and at most one a slot, so other slices hold only targets.
  for (int first = 0; scored && first < shape.outputs; first += limits_.head_rows) {
    if (first > 0) RETURN_IF_ERROR(RunHead(shape, first));
    RETURN_IF_ERROR(Score(inputs, first, std::min(limits_.head_rows, shape.outputs - first)));
  }
  return absl::OkStatus();
}

Pass DeviceBackend::PassOf(const StepShape& shape) {
  const StepInputs inputs = InputsIn(workspace_.inputs, shape);
  for (size_t layer = 0; layer < caches_.size(); ++layer) {
    if (!layout_.layers[layer]) continue;
    LayerCache& cache = caches_[layer];
    const size_t group = layout_.layers[layer]->group;
    cache.places = inputs.places.subspan(group * shape.tokens, shape.tokens);
    cache.rows = inputs.rows.subspan(group * shape.rows, shape.rows);
    cache.pages = inputs.pages;
  }
  States states;
  if (capacity_.state_pages > 0) {
    states = {.pool = {layout_.slabs, capacity_.pages, static_cast<int>(layout_.PieceBytes())},
              .data = std::as_writable_bytes(slabs_.span()),
              .rows = inputs.state_rows,
              .pages = inputs.pages,
              .first_cells = layout_.first_cells};
  }
  const size_t residual_elements = static_cast<size_t>(shape.tokens) * model_.spec.hidden_size;
  return {.device = *device_,
          .tokens = shape.tokens,
          .rows = shape.rows,
          .decode_rows = shape.decode_rows,
          .ids = inputs.ids,
          .recent = workspace_.slots.recent(),
          .positions = inputs.positions,
          .residual = workspace_.residual.first(residual_elements),
          .scratch = workspace_.scratch,
          .caches = caches_,
          .states = states,
          .chained = shape.chained,
          .adapter_groups = inputs.adapter_groups,
          .adapters = inputs.adapters};
}

absl::Status DeviceBackend::RunHead(const StepShape& shape, int first) {
  const int rows = std::min(limits_.head_rows, shape.outputs - first);
  HeadSlice slice{.rows = rows, .logits = Logits(rows)};
  if (!shape.decode_only) {
    slice.sources = InputsIn(workspace_.inputs, shape).sources.subspan(first, rows);
  }
  return model_.head->Run(PassOf(shape), slice);
}

absl::Status DeviceBackend::RunSampler(const StepInputs& inputs) {
  const auto rows = static_cast<int>(inputs.samples.size());
  return Execute(
      *device_, SampleParams{rows, model_.spec.vocabulary_size, sampleable_tokens_, limits_.slots},
      SampleBuffers{Logits(rows), inputs.samples, workspace_.slots.states(),
                    workspace_.slots.recent(), inputs.chosen.first(rows), workspace_.masks.span()});
}

absl::Status DeviceBackend::Score(const StepInputs& inputs, int first, int count) {
  return Execute(*device_, ScoreParams{count, model_.spec.vocabulary_size},
                 ScoreBuffers{Logits(count), inputs.chosen.subspan(first, count),
                              inputs.top_counts.subspan(first, count),
                              workspace_.scores.span().subspan(first, count)});
}

StepInputs DeviceBackend::InputsIn(const Array<std::byte>& block, const StepShape& shape) const {
  return StepInputs::In(block.span(), shape, workspace_.tables);
}

std::span<float> DeviceBackend::Logits(int rows) const {
  return workspace_.logits.first(static_cast<size_t>(rows) * model_.spec.vocabulary_size);
}

// Part of a step may have run, so even a kernel's refusal must not pass for a refused plan.
absl::Status DeviceBackend::Fail(const absl::Status& cause) {
  failure_ = absl::IsInvalidArgument(cause) ? absl::InternalError(cause.message()) : cause;
  return failure_;
}

}  // namespace nibble
