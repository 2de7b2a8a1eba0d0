// The scheduler's part in constrained decoding: see "Masks" in docs/scheduling.md.
#include <algorithm>
#include <utility>

#include "base/check.h"
#include "server/scheduler/scheduler.h"

namespace nibble {

std::vector<std::shared_ptr<MaskTask>> Scheduler::TakeMaskTasks() {
  return std::exchange(mask_tasks_, {});
}

std::optional<RequestUpdate> Scheduler::MaskMade(RequestId id) {
  Sequence* sequence = Find(id);
  if (!sequence) return std::nullopt;
  if (const absl::Status& failure = sequence->mask_task->mask().status(); !failure.ok()) {
    return Abort(*sequence, failure);
  }
  sequence->mask_state = Sequence::MaskState::kReady;
  QueueIfItWantsRows(*sequence);
  return std::nullopt;
}

bool Scheduler::HasAllMasks() const {
  return std::ranges::all_of(masked_rows_, [&](size_t row) {
    const Sequence& sequence = *steps_in_flight_.back()[row].sequence;
    return sequence.ended || sequence.mask_state == Sequence::MaskState::kReady;
  });
}

std::vector<RowMask> Scheduler::TakeMasks() {
  NIBBLE_CHECK(owes_masks());
  std::vector<RowMask> masks;
  for (const size_t index : std::exchange(masked_rows_, {})) {
    auto& [sequence, end] = steps_in_flight_.back()[index];
    RowMask& mask = masks.emplace_back();
    if (sequence->ended) continue;
    if (sequence->mask_state == Sequence::MaskState::kReady) {
      mask = *sequence->mask_task->mask();
      sequence->mask_state = Sequence::MaskState::kDue;
    } else {
      // The position will be written again, so its page must not be shared or released yet.
      sequence->planned = --end;
      sequence->last_row_planned = false;
      sequence->mask_state = Sequence::MaskState::kLate;
      ++counts_.late_masks;
    }
  }
  return masks;
}

}  // namespace nibble
