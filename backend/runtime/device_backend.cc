#include "backend/runtime/device_backend.h"

#include <algorithm>
#include <utility>

#include "backend/runtime/execute.h"
#include "base/check.h"

namespace nibble {
namespace {

template <class T>
absl::Status Download(Device& device, std::span<T> from, const Array<T>& to) {
  return device.Download(std::as_bytes(from), std::as_writable_bytes(to.first(from.size())));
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
      capacity_{.page_tokens = device_->page_tokens(),
                .slots = limits.slots,
                .max_batch_tokens = limits.max_batch_tokens,
                .groups = layout_.groups,
                .deterministic = options.deterministic} {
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
  caches_.clear();
  slabs_.clear();
  for (int slab = 0; slab < layout_.slabs; ++slab) {
    const size_t elements = layout_.token_elements * capacity_.page_tokens * pages;
    ASSIGN_OR_RETURN(slabs_.emplace_back(), device_->Allocate<Bf16>(elements));
  }
  for (size_t layer = 0; layer < layout_.layers.size(); ++layer) {
    const AttentionLayerSpec& attention = model_.spec.layers[layer].attention;
    const auto [group, slab] = layout_.layers[layer];
    const CacheShape shape{pages * layout_.groups[group].page_scale, capacity_.page_tokens,
                           attention.kv_heads, attention.head_dim};
    RETURN_IF_ERROR(shape.Validate());
    caches_.push_back({shape, slabs_[slab].span()});
  }
  capacity_.pages = pages;
  capacity_.max_context = max_context;
  checker_ = PlanChecker(capacity_, model_.spec.vocabulary_size);

  if (!record_) return absl::OkStatus();
  for (const int rows : DecodeBuckets(limits_.slots)) {
    const auto run = [this, rows] { return RunModel(StepShape::DecodeOnly(rows), false); };
    ASSIGN_OR_RETURN(std::unique_ptr<Recording> recording, device_->Record(run));
    buckets_.push_back({rows, std::move(recording)});
  }
  return absl::OkStatus();
}

absl::Status DeviceBackend::Forward(const StepPlan& plan) {
  RETURN_IF_ERROR(failure_);
  if (outstanding_ == kMaxOutstanding) {
    return Invalid(kMaxOutstanding, " steps are outstanding already; wait for one first");
  }
  RETURN_IF_ERROR(checker_.Admit(plan));
  const int index = (oldest_ + outstanding_) % kMaxOutstanding;
  const absl::Status enqueued = Enqueue(plan, steps_[index], workspace_.staging[index]);
  if (!enqueued.ok()) return Fail(enqueued);
  ++outstanding_;
  return absl::OkStatus();
}

absl::StatusOr<std::optional<StepResult>> DeviceBackend::Wait(absl::Time deadline) {
  RETURN_IF_ERROR(failure_);
  if (outstanding_ == 0) return Invalid("no step is outstanding");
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

  StepShape shape = StepShape::Of(plan, capacity_);
  Recording* recording = nullptr;
  if (shape.decode_only && record_) {
    const Bucket& bucket = *std::ranges::lower_bound(buckets_, shape.rows, {}, &Bucket::rows);
    shape = StepShape::DecodeOnly(bucket.rows);
    recording = bucket.recording.get();
  }
  ASSIGN_OR_RETURN(const auto projection, LinearSpec::Create({shape.tokens, model_.projection}));
  step.path = device_->Compile(projection).path;

  const StepInputs staged = InputsIn(staging.inputs, shape);
  ASSIGN_OR_RETURN(const int page_entries,
                   step.packing.Pack(plan, shape, capacity_, model_.spec.vocabulary_size,
                                     workspace_.slots, staged));
  const size_t bytes = StepInputs::Bytes(shape, limits_.cache_groups, page_entries);
  RETURN_IF_ERROR(device_->Upload(staging.inputs.first(bytes), workspace_.inputs.first(bytes)));

  const StepInputs inputs = InputsIn(workspace_.inputs, shape);
  const bool scored = step.packing.scored();
  if (recording == nullptr) {
    RETURN_IF_ERROR(RunModel(shape, scored));
  } else {
    RETURN_IF_ERROR(recording->Replay());
    if (scored) RETURN_IF_ERROR(Score(inputs, 0, shape.outputs));
  }

  if (shape.outputs > 0) RETURN_IF_ERROR(Download(*device_, inputs.chosen, staging.chosen));
  if (scored) {
    RETURN_IF_ERROR(Download(*device_, workspace_.scores.first(shape.outputs), staging.scores));
  }
  return staging.done->Place();
}

absl::Status DeviceBackend::RunModel(const StepShape& shape, bool scored) {
  const StepInputs inputs = InputsIn(workspace_.inputs, shape);
  for (size_t layer = 0; layer < caches_.size(); ++layer) {
    LayerCache& cache = caches_[layer];
    const size_t group = layout_.layers[layer].group;
    cache.places = inputs.places.subspan(group * shape.tokens, shape.tokens);
    cache.rows = inputs.rows.subspan(group * shape.rows, shape.rows);
    cache.pages = inputs.pages;
  }
  const size_t residual_elements = static_cast<size_t>(shape.tokens) * model_.spec.hidden_size;
  const Pass pass{.device = *device_,
                  .tokens = shape.tokens,
                  .rows = shape.rows,
                  .decode_rows = shape.decode_rows,
                  .ids = inputs.ids,
                  .recent = workspace_.slots.recent(),
                  .positions = inputs.positions,
                  .residual = workspace_.residual.first(residual_elements),
                  .scratch = workspace_.scratch,
                  .caches = caches_,
                  .chained = shape.chained};
  for (const std::unique_ptr<Block>& block : model_.blocks) RETURN_IF_ERROR(block->Run(pass));

  // Samples are the first outputs and at most one a slot, so the first slice holds them all.
  for (int first = 0; first < shape.outputs; first += limits_.head_rows) {
    const int rows = std::min(limits_.head_rows, shape.outputs - first);
    HeadSlice slice{.rows = rows, .logits = Logits(rows)};
    if (!shape.decode_only) slice.sources = inputs.sources.subspan(first, rows);
    RETURN_IF_ERROR(model_.head->Run(pass, slice));
    if (first == 0 && shape.sampled > 0) RETURN_IF_ERROR(Sample(inputs));
    if (scored) RETURN_IF_ERROR(Score(inputs, first, rows));
  }
  return absl::OkStatus();
}

absl::Status DeviceBackend::Sample(const StepInputs& inputs) {
  const auto rows = static_cast<int>(inputs.samples.size());
  return Execute(*device_,
                 SampleParams{rows, model_.spec.vocabulary_size, sampleable_tokens_, limits_.slots},
                 SampleBuffers{Logits(rows), inputs.samples, workspace_.slots.states(),
                               workspace_.slots.recent(), inputs.chosen.first(rows)});
}

absl::Status DeviceBackend::Score(const StepInputs& inputs, int first, int count) {
  return Execute(*device_, ScoreParams{count, model_.spec.vocabulary_size},
                 ScoreBuffers{Logits(count), inputs.chosen.subspan(first, count),
                              inputs.top_counts.subspan(first, count),
                              workspace_.scores.span().subspan(first, count)});
}

StepInputs DeviceBackend::InputsIn(const Array<std::byte>& block, const StepShape& shape) const {
  return StepInputs::In(block.span(), shape, limits_.cache_groups, limits_.page_entries);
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
