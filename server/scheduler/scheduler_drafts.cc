// The scheduler's part in speculative decoding: see "Drafts" in docs/scheduling.md.
#include <algorithm>

#include "server/scheduler/scheduler.h"

namespace nibble {

bool Scheduler::HasDraftsInFlight() const {
  return std::ranges::any_of(running_, [](const Sequence* s) { return s->slack > 0; });
}

// Takes the pages for a row after one whose drafts are in flight. If that row might not fit where
// the drafts put it, this returns false, and the sequence waits for their result.
bool Scheduler::MakeRoomAfterDrafts(Sequence& sequence) {
  // The row in flight had no mask in time, so the device has no count of its accepted drafts.
  if (sequence.planned < std::ssize(sequence.tokens)) return false;
  const int end = sequence.planned + sequence.slack + 1;
  return end <= sequence.FarthestEnd(sequence.planned) && sequence.pages.TryToGrow(end, pool_);
}

// Widens the rows of a step that only decodes, and returns the drafts of the longest.
int Scheduler::PlanDrafts() {
  const bool must_repeat =
      planned_.rows.size() == 1 && planned_.rows[0].sequence->request.repeats_alone;
  if (must_repeat && !capacity_.drafts_are_fixed) return 0;
  policy_rows_.clear();
  for (size_t i = 0; i < planned_.rows.size(); ++i) {
    const Sequence& sequence = *planned_.rows[i].sequence;
    const StepRow& row = plan_.rows[i];
    if (sequence.state.Repeats(row)) return 0;
    policy_rows_.push_back({.grade = planned_.rows[i].grade,
                            .room = sequence.FarthestEnd(row.position) - row.latest_end()});
  }
  const int chosen = policy_.Choose(policy_rows_);

  int longest = 0;
  for (size_t i = 0; chosen > 0 && i < planned_.rows.size(); ++i) {
    Sequence& sequence = *planned_.rows[i].sequence;
    StepRow& row = plan_.rows[i];
    int drafts = std::min(chosen, policy_rows_[i].room);
    while (drafts > 0 && !sequence.pages.TryToGrow(row.latest_end() + drafts, pool_)) --drafts;
    sequence.AddDrafts(drafts, row);
    planned_.rows[i].drafts = drafts;
    longest = std::max(longest, drafts);
  }
  return longest;
}

void Scheduler::RecordAcceptance(const RowInFlight& row, const RowResult& result) {
  if (result.sampled.empty()) return;
  double& score = row.sequence->draft_score;
  if (row.drafts > 0) {
    const int accepted = static_cast<int>(result.sampled.size()) - 1;
    policy_.RecordDrafts(row.grade, row.drafts, accepted, score);
    ++counts_.drafted_rows;
    counts_.draft_tokens += row.drafts;
  } else if (result.guessed) {
    policy_.RecordGuess(row.grade, *result.guessed, score);
  }
}

}  // namespace nibble
