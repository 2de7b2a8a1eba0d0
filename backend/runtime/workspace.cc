#include "backend/runtime/workspace.h"

#include "backend/runtime/step_inputs.h"

namespace nibble {

absl::StatusOr<Workspace> Workspace::Create(Device& device, const ModelSpec& spec,
                                            const Limits& limits) {
  // Every token may have a target, and every row a sample besides.
  const StepShape largest{.tokens = limits.max_batch_tokens,
                          .rows = limits.slots,
                          .outputs = limits.max_batch_tokens + limits.slots,
                          .sampled = limits.slots};
  const size_t tokens = largest.tokens, vocabulary = spec.vocabulary_size;

  Workspace workspace;
  const auto allocate = [&]<class T>(Array<T>& array, size_t count) -> absl::Status {
    ASSIGN_OR_RETURN(array, device.Allocate<T>(count));
    workspace.device_bytes += count * sizeof(T);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(allocate(workspace.inputs,
                           StepInputs::Bytes(largest, limits.cache_groups, limits.page_entries)));
  RETURN_IF_ERROR(allocate(workspace.residual, tokens * spec.hidden_size));
  ASSIGN_OR_RETURN(workspace.scratch, Scratch::Create(device, spec, limits.max_batch_tokens));
  workspace.device_bytes += workspace.scratch.device_bytes;
  RETURN_IF_ERROR(allocate(workspace.logits, limits.head_rows * vocabulary));
  const size_t mask_words = MaskWords(spec.vocabulary_size);
  RETURN_IF_ERROR(allocate(workspace.masks, limits.slots * mask_words));
  RETURN_IF_ERROR(allocate(workspace.scores, largest.outputs));
  ASSIGN_OR_RETURN(workspace.slots, SlotTable::Create(device, limits.slots, spec.vocabulary_size));
  workspace.device_bytes += workspace.slots.states().size_bytes();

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
