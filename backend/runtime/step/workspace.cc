#include "backend/runtime/step/workspace.h"

#include <algorithm>

namespace nibble {

namespace {

// Every token may have a target, and every slot a sample besides. In deterministic mode every
// token may be a row of attention.
StepShape LargestStep(const Limits& limits) {
  const StepShape shape{.tokens = limits.max_batch_tokens,
                        .rows = limits.max_batch_tokens,
                        .outputs = limits.max_batch_tokens + limits.slots,
                        .sampled = limits.slots};
  return shape.WithAdapters(limits.adapters);
}

absl::Status AllocateArrays(Workspace& workspace, Allocator& allocate, const ModelSpec& spec,
                            const Limits& limits) {
  const StepShape largest = LargestStep(limits);
  const size_t tokens = largest.tokens, vocabulary = spec.vocabulary_size, slots = limits.slots;
  workspace.vocabulary = spec.vocabulary_size;
  workspace.tables = {limits.cache_groups,
                      std::ranges::any_of(spec.layers, &LayerSpec::has_recurrence),
                      limits.page_entries};
  RETURN_IF_ERROR(allocate(workspace.inputs, StepInputs::Bytes(largest, workspace.tables)));
  RETURN_IF_ERROR(allocate(workspace.residual, tokens * spec.hidden_size));
  RETURN_IF_ERROR(
      allocate(workspace.gathered, static_cast<size_t>(limits.head_rows) * spec.hidden_size));
  ASSIGN_OR_RETURN(workspace.scratch, Scratch::Create(allocate, spec, limits.max_batch_tokens));
  RETURN_IF_ERROR(allocate(workspace.logits, limits.head_rows * vocabulary));
  RETURN_IF_ERROR(allocate(workspace.masks, slots * MaskWords(spec.vocabulary_size)));
  return allocate(workspace.scores, largest.outputs);
}

}  // namespace

size_t Workspace::DeviceBytes(const ModelSpec& spec, const Limits& limits) {
  Workspace unused;
  Allocator count;
  AllocateArrays(unused, count, spec, limits).IgnoreError();
  return count.bytes + sizeof(TokenState) * limits.slots * spec.vocabulary_size;
}

absl::StatusOr<Workspace> Workspace::Create(Device& device, const ModelSpec& spec,
                                            const Limits& limits) {
  const StepShape largest = LargestStep(limits);
  Workspace workspace;
  Allocator allocate{&device};
  RETURN_IF_ERROR(AllocateArrays(workspace, allocate, spec, limits));
  ASSIGN_OR_RETURN(workspace.slots, SlotTable::Create(device, limits.slots, spec.vocabulary_size));

  for (Staging& staging : workspace.staging) {
    ASSIGN_OR_RETURN(staging.inputs, device.AllocateStaging<std::byte>(workspace.inputs.size()));
    ASSIGN_OR_RETURN(staging.samples, device.AllocateStaging<SampleRow>(largest.sampled));
    ASSIGN_OR_RETURN(staging.masks, device.AllocateStaging<uint32_t>(workspace.masks.size()));
    ASSIGN_OR_RETURN(staging.chosen, device.AllocateStaging<int32_t>(largest.outputs));
    ASSIGN_OR_RETURN(staging.scores, device.AllocateStaging<PositionScores>(largest.outputs));
    ASSIGN_OR_RETURN(staging.done, device.MakeFence());
  }
  return workspace;
}

}  // namespace nibble
