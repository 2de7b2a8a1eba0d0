#include "backend/runtime/step/workspace.h"

#include <algorithm>

#include "backend/runtime/draft/state_commit.h"

namespace nibble {

namespace {

// Every token may have a target, and every slot a sample besides. In deterministic mode every
// token may be a row of attention.
StepShape LargestStep(const Limits& limits) {
  const StepShape shape{.tokens = limits.max_batch_tokens,
                        .rows = limits.max_batch_tokens,
                        .decode_rows = limits.max_batch_tokens,
                        .outputs = limits.max_batch_tokens + limits.slots,
                        .sampled = std::max(limits.slots, limits.draft_positions),
                        .images = limits.images};
  return shape.WithAdapters(limits.adapters);
}

size_t InputBytes(const Limits& limits, const TableShape& tables) {
  size_t bytes = StepInputs::Bytes(LargestStep(limits), tables);
  for (int width = 2; width <= 1 + limits.max_drafts; ++width) {
    const auto shape = StepShape::DecodeOnly(limits.draft_positions / width, width);
    bytes = std::max(bytes, StepInputs::Bytes(shape.WithAdapters(limits.adapters), tables));
  }
  return bytes;
}

absl::Status AllocateArrays(Workspace& workspace, Allocator& allocate, const ModelSpec& spec,
                            const Limits& limits, const DrafterNeeds& needs) {
  const StepShape largest = LargestStep(limits);
  const size_t tokens = largest.tokens, vocabulary = spec.vocabulary_size,
               samples = largest.sampled;
  workspace.vocabulary = spec.vocabulary_size;
  workspace.tables = {limits.cache_groups,
                      std::ranges::any_of(spec.layers, &LayerSpec::has_recurrence),
                      limits.page_entries, /*drafter=*/limits.max_drafts > 0};
  workspace.tap_elements = needs.taps.size() * spec.hidden_size;
  workspace.log_elements = StateCommit::LogElements(spec);
  RETURN_IF_ERROR(allocate(workspace.inputs, InputBytes(limits, workspace.tables)));
  RETURN_IF_ERROR(allocate(workspace.taps, tokens * workspace.tap_elements));
  RETURN_IF_ERROR(allocate(workspace.state_log, limits.draft_positions * workspace.log_elements));
  RETURN_IF_ERROR(allocate(workspace.residual, tokens * spec.hidden_size));
  RETURN_IF_ERROR(
      allocate(workspace.gathered, static_cast<size_t>(limits.head_rows) * spec.hidden_size));
  ASSIGN_OR_RETURN(workspace.scratch, Scratch::Create(allocate, spec, limits.max_batch_tokens));
  RETURN_IF_ERROR(allocate(workspace.logits, limits.head_rows * vocabulary));
  RETURN_IF_ERROR(allocate(workspace.masks, samples * MaskWords(spec.vocabulary_size)));
  return allocate(workspace.scores, largest.outputs);
}

}  // namespace

size_t Workspace::DeviceBytes(const ModelSpec& spec, const Limits& limits,
                              const DrafterNeeds& needs) {
  Workspace unused;
  Allocator count;
  AllocateArrays(unused, count, spec, limits, needs).IgnoreError();
  return count.bytes + sizeof(TokenState) * limits.slots * spec.vocabulary_size;
}

absl::StatusOr<Workspace> Workspace::Create(Device& device, const ModelSpec& spec,
                                            const Limits& limits, const DrafterNeeds& needs) {
  const StepShape largest = LargestStep(limits);
  Workspace workspace;
  Allocator allocate{&device};
  RETURN_IF_ERROR(AllocateArrays(workspace, allocate, spec, limits, needs));
  ASSIGN_OR_RETURN(workspace.slots, SlotTable::Create(device, limits.slots, spec.vocabulary_size));

  for (Staging& staging : workspace.staging) {
    ASSIGN_OR_RETURN(staging.inputs, device.AllocateStaging<std::byte>(workspace.inputs.size()));
    ASSIGN_OR_RETURN(staging.samples, device.AllocateStaging<SampleRow>(largest.sampled));
    ASSIGN_OR_RETURN(staging.masks, device.AllocateStaging<uint32_t>(workspace.masks.size()));
    ASSIGN_OR_RETURN(staging.scores, device.AllocateStaging<PositionScores>(largest.outputs));
    ASSIGN_OR_RETURN(staging.drafted, device.MakeFence());
    ASSIGN_OR_RETURN(staging.done, device.MakeFence());
  }
  return workspace;
}

}  // namespace nibble
