// The scheduler's part in snapshots: which rows write one, and the one that is kept for a
// preemption. See "Snapshots" and "The protected snapshot" in docs/scheduling.md.
#include <utility>

#include "server/scheduler/scheduler.h"

namespace nibble {

// The protection lapses while the first in the queue has a claim on others' pages, so that it never
// keeps such a request out.
bool Scheduler::ProtectsSnapshot() const {
  if (capacity_.state_pages == 0 || running_.empty()) return false;
  if (queue_.empty()) return true;
  const Sequence& head = **queue_.begin();
  return !head.has_preempted && NextVictim(&head) == nullptr;
}

// The long sequence that a lack of pages would preempt first, or null. That is never the first in
// rank, unless it is paused.
Sequence* Scheduler::ProtectedSequence() const {
  if (!ProtectsSnapshot()) return nullptr;
  Sequence* chosen = nullptr;
  for (Sequence* sequence : running_) {
    if (sequence->last_row_planned || (sequence == running_.front() && !sequence->paused)) continue;
    if (!sequence->state.places().IsLong(std::ssize(sequence->tokens))) continue;
    if (chosen == nullptr || sequence->paused || !chosen->paused) chosen = sequence;
  }
  return chosen;
}

// Nothing can evict the snapshot while it is held, and its pages do not count as available.
void Scheduler::HoldProtectedSnapshot() {
  ReleaseProtectedSnapshot();
  Sequence* sequence = ProtectedSequence();
  if (sequence == nullptr) return;
  sequence->state.ForgetEvicted(pool_);
  if (const SequenceState::Snapshot& latest = sequence->state.latest(); latest.position > 0) {
    protected_snapshot_ = pool_.Find(latest.key);
    pool_.Share(*protected_snapshot_);
  }
}

void Scheduler::ReleaseProtectedSnapshot() {
  if (protected_snapshot_) pool_.Release(*std::exchange(protected_snapshot_, std::nullopt));
}

// A snapshot is of use only once the pages before it have entered the prefix cache.
bool Scheduler::IsProtectedSnapshotInFlight() const {
  const Sequence* sequence = ProtectedSequence();
  return sequence != nullptr && sequence->rows_in_flight > 0 &&
         sequence->state.latest().position > sequence->pages.committed();
}

// The pages that an admission must leave available, for a protected snapshot that is yet to be
// held.
int Scheduler::PagesForProtection(const Sequence& newcomer, const SnapshotPlaces& places) const {
  if (protected_snapshot_ || !ProtectsSnapshot()) return 0;
  const bool is_needed =
      places.IsLong(std::ssize(newcomer.tokens)) || ProtectedSequence() != nullptr;
  return is_needed ? capacity_.state_pages : 0;
}

// The available pages that the first in the queue needs, if it was preempted and can still resume.
int Scheduler::PagesToResume() const {
  if (queue_.empty() || !(*queue_.begin())->scheduled_at) return 0;
  const AdmissionPlan admission = PlanAdmission(**queue_.begin());
  return admission.hit.committed() > 0 ? admission.pages : 0;
}

// Plans the recurrent states' reads, writes and snapshots. It comes last in a step, so that
// snapshots take only pages that nothing else needs, and so that no row resumes from a snapshot
// that this step writes.
void Scheduler::PlanStates() {
  std::optional<int> reserved;
  const auto plan_row = [&](size_t index, bool is_protected) {
    Sequence& sequence = *planned_.rows[index].sequence;
    StepRow& row = plan_.rows[index];
    const int position = sequence.state.PlanRow(row, pool_);
    if (position == 0) return;
    if (!reserved) reserved = PagesToResume();
    const auto keys = sequence.KeysUpTo(position, capacity_);
    counts_.snapshots +=
        sequence.state.TakeSnapshot(position, keys, {*reserved, is_protected}, row, pool_);
  };

  // The protected sequence goes first, and its new snapshot may take the place of its last.
  ReleaseProtectedSnapshot();
  Sequence* first = ProtectedSequence();
  if (first != nullptr) first->state.ForgetEvicted(pool_);
  for (size_t i = 0; i < planned_.rows.size(); ++i) {
    if (planned_.rows[i].sequence.get() == first) plan_row(i, /*is_protected=*/true);
  }
  HoldProtectedSnapshot();
  for (size_t i = 0; i < planned_.rows.size(); ++i) {
    if (planned_.rows[i].sequence.get() != first) plan_row(i, /*is_protected=*/false);
  }
  for (const RowInFlight& row : planned_.rows) row.sequence->state.FinishStep(pool_);
}

}  // namespace nibble
