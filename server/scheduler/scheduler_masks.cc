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

void Scheduler::SetDrafts(MaskedDrafts drafts) {
  NIBBLE_CHECK(wants_drafts_ && drafts.size() == masked_rows_.size());
  wants_drafts_ = false;
  masked_drafts_ = std::move(drafts);
}

std::vector<std::shared_ptr<DraftMaskTask>> Scheduler::TakeDraftMaskTasks() {
  std::vector<std::shared_ptr<DraftMaskTask>> tasks;
  for (size_t i = 0; i < masked_drafts_.size(); ++i) {
    RowInFlight& row = steps_in_flight_.back().rows[masked_rows_[i]];
    const Sequence& sequence = *row.sequence;
    if (row.drafts == 0 || row.draft_masks || sequence.ended) continue;
    if (sequence.mask_state != Sequence::MaskState::kReady) continue;
    NIBBLE_CHECK(std::ssize(masked_drafts_[i]) == row.drafts);
    row.draft_masks = sequence.mask_task->ForDrafts(std::move(masked_drafts_[i]));
    if (!row.draft_masks->done()) tasks.push_back(row.draft_masks);
  }
  return tasks;
}

bool Scheduler::HasAllMasks() const {
  return std::ranges::all_of(masked_rows_, [&](size_t index) {
    const RowInFlight& row = steps_in_flight_.back().rows[index];
    if (row.sequence->ended) return true;
    if (row.drafts > 0) return row.draft_masks && row.draft_masks->done();
    return row.sequence->mask_state == Sequence::MaskState::kReady;
  });
}

std::vector<RowMask> Scheduler::TakeMasks() {
  NIBBLE_CHECK(owes_masks());
  wants_drafts_ = false;
  masked_drafts_.clear();
  StepInFlight& step = steps_in_flight_.back();
  std::vector<RowMask> masks;
  for (const size_t index : std::exchange(masked_rows_, {})) {
    RowInFlight& row = step.rows[index];
    Sequence& sequence = *row.sequence;
    RowMask& mask = masks.emplace_back();
    if (sequence.ended) continue;
    if (sequence.mask_state == Sequence::MaskState::kReady) {
      mask = row.draft_masks ? row.draft_masks->Take() : RowMask(*sequence.mask_task->mask());
      sequence.mask_state = Sequence::MaskState::kDue;
    } else {
      // The position will be written again, so its page must not be shared or released yet.
      --row.end;
      --sequence.planned;
      if (step.verifies()) sequence.state.Shift(-1);
      sequence.last_row_planned = false;
      sequence.mask_state = Sequence::MaskState::kLate;
      ++counts_.late_masks;
    }
  }
  return masks;
}

}  // namespace nibble
