#include "server/scheduler/scheduler.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/check.h"
#include "server/log/log.h"

namespace nibble {
namespace {

// Whether a running sequence must give up its place to a waiting one.
bool YieldsTo(const Sequence& sequence, const Sequence& newcomer) {
  return sequence.paused || sequence.request.priority > newcomer.request.priority;
}

}  // namespace

Scheduler::Scheduler(const Capacity& capacity, bool prefix_cache)
    : capacity_(capacity),
      longest_sequence_(capacity.LongestSequence()),
      prefix_cache_(prefix_cache),
      pool_(capacity.pages) {
  NIBBLE_CHECK(capacity.pages > 0 && capacity.page_tokens > 0);
  NIBBLE_CHECK(capacity.slots > 0 && capacity.max_batch_tokens >= capacity.slots);
  NIBBLE_CHECK(capacity.max_batch_tokens >= capacity.CutTokens());
  for (int slot = capacity.slots - 1; slot >= 0; --slot) free_slots_.push_back(slot);
}

std::vector<RequestId> Scheduler::PlannedRequests() const {
  std::vector<RequestId> ids;
  ids.reserve(steps_in_flight_.back().size());
  for (const RowInFlight& row : steps_in_flight_.back()) ids.push_back(row.sequence->request.id);
  return ids;
}

SchedulerLoad Scheduler::load() const {
  return {.running = static_cast<int>(running_.size()),
          .waiting = static_cast<int>(sequences_.size() - running_.size()),
          .cache_usage = static_cast<double>(pool_.size() - pool_.available()) / pool_.size()};
}

// Requests coming and going.

void Scheduler::Add(TokenRequest request) {
  if (!prefix_cache_) request.prefix_keys.clear();
  const auto sequence =
      std::make_shared<Sequence>(std::move(request), arrivals_++, longest_sequence_);
  const bool id_is_new = sequences_.emplace(sequence->request.id, sequence).second;
  NIBBLE_CHECK(id_is_new);
  queue_.insert(sequence.get());
}

Sequence* Scheduler::Find(RequestId id) {
  const auto found = sequences_.find(id);
  return found == sequences_.end() ? nullptr : found->second.get();
}

void Scheduler::Cancel(RequestId id) {
  if (Sequence* sequence = Find(id)) End(*sequence);
}

void Scheduler::Pause(RequestId id) {
  if (Sequence* sequence = Find(id)) {
    sequence->paused = true;
    queue_.erase(sequence);
  }
}

void Scheduler::Resume(RequestId id) {
  if (Sequence* sequence = Find(id)) {
    sequence->paused = false;
    QueueIfItWantsRows(*sequence);
  }
}

void Scheduler::QueueIfItWantsRows(Sequence& sequence) {
  if (!sequence.running() && sequence.wants_rows()) queue_.insert(&sequence);
}

std::vector<RequestUpdate> Scheduler::AbortAll() {
  std::vector<RequestUpdate> updates;
  while (!sequences_.empty()) updates.push_back(Abort(*sequences_.begin()->second, {}));
  return updates;
}

RequestUpdate Scheduler::Abort(Sequence& sequence, absl::Status failure) {
  RequestUpdate update{.id = sequence.request.id,
                       .finish = FinishReason::kAborted,
                       .failure = std::move(failure),
                       .cached_tokens = sequence.cached_tokens,
                       .scheduled_at = sequence.scheduled_at.value_or(SteadyTime())};
  End(sequence);
  return update;
}

// Attention multiplies a masked value by zero, so a NaN can spread to the earlier tokens of its
// chunk. Their pages and snapshots must not serve another request that shares only those tokens.
RequestUpdate Scheduler::AbortForNonFiniteLogits(Sequence& sequence) {
  ++counts_.non_finite_requests;
  const std::span<const PrefixKey> keys = sequence.KeysUpTo(0, capacity_);
  SequencePages::Forget(capacity_, pool_, keys);
  for (int pages = 1; pages <= std::ssize(keys); ++pages) {
    pool_.Forget(SnapshotKey(capacity_, keys, pages * capacity_.page_tokens));
  }
  return Abort(sequence,
               LoggableError(absl::StatusCode::kInternal, "the model's logits are not finite",
                             ": its weights or the adapter's hold NaN or infinity, or overflow"));
}

void Scheduler::End(Sequence& sequence) {
  if (sequence.running()) {
    ReleaseSlotAndPages(sequence);
  } else {
    queue_.erase(&sequence);
  }
  sequence.ended = true;
  sequences_.erase(sequences_.find(sequence.request.id));
}

// Rows in flight may still use the slot and the pages. That is safe, because steps run in order and
// their next user comes in a later step.
void Scheduler::ReleaseSlotAndPages(Sequence& sequence) {
  running_.erase(std::ranges::find(running_, &sequence));
  free_slots_.push_back(std::exchange(sequence.slot, Sequence::kNoSlot));
  sequence.Release(pool_);
}

// Preemption.

// How many new pages the running sequences need to go on for that many more steps.
int Scheduler::PagesToGrow(int steps) const {
  int pages = 0;
  for (const Sequence* sequence : running_) {
    if (sequence->wants_rows()) pages += sequence->pages.PagesToGrow(sequence->WantedEnd(steps));
  }
  return pages;
}

// Chooses whom to preempt, among the sequences that yield to `newcomer`, or among all if it is
// null. It prefers one whose last row is already planned, then a paused one, then the last in rank.
Sequence* Scheduler::NextVictim(const Sequence* newcomer) const {
  const auto idleness = [](const Sequence* s) { return std::pair(s->last_row_planned, s->paused); };
  Sequence* victim = nullptr;
  for (Sequence* sequence : running_) {
    if (newcomer && !YieldsTo(*sequence, *newcomer)) continue;
    if (!victim || idleness(sequence) >= idleness(victim)) victim = sequence;
  }
  return victim;
}

void Scheduler::Preempt(Sequence& sequence) {
  ReleaseSlotAndPages(sequence);
  QueueIfItWantsRows(sequence);
  if (!sequence.last_row_planned) ++counts_.preemptions;
}

bool Scheduler::PreemptToGrow() {
  bool preempted = false;
  while (PagesToGrow(1) > pool_.available()) {
    Preempt(*NextVictim(nullptr));
    preempted = true;
  }
  return preempted;
}

bool Scheduler::PreemptToAdmit() {
  if (queue_.empty()) return false;
  const Sequence& head = **queue_.begin();
  if (head.rows_in_flight > 0 || !NextVictim(&head)) return false;
  const auto pages_short = [&](int steps) {
    return PlanAdmission(head).pages + PagesToGrow(steps) - pool_.available();
  };
  const int missing = pages_short(1);
  if (missing <= 0 && !free_slots_.empty()) return false;

  // Nobody is preempted if even all who yield could not make enough room.
  int yielded = 0;
  for (const Sequence* sequence : running_) {
    if (!YieldsTo(*sequence, head)) continue;
    const int growth = sequence->pages.PagesToGrow(sequence->WantedEnd(1));
    yielded += sequence->pages.size() + capacity_.state_pages + std::max(growth, 1);
  }
  if (yielded < missing) return false;

  // The head is admitted in the next step, so the room must outlast that step's growth too.
  while (Sequence* victim = NextVictim(&head)) {
    Preempt(*victim);
    if (pages_short(2) <= 0) break;
  }
  return true;
}

// Admission.

Scheduler::AdmissionPlan Scheduler::PlanAdmission(const Sequence& sequence) const {
  const std::span<const PrefixKey> keys = sequence.ReusableKeys(capacity_.page_tokens);
  AdmissionPlan admission{SequencePages::Find(capacity_, pool_, keys)};
  SequencePages& hit = admission.hit;
  if (capacity_.state_pages > 0 && !sequence.keys.empty()) {
    // A hit must end at a snapshot, and every cache group must be able to resume there. Each
    // condition shortens the hit in turn, until both hold.
    const int shared = hit.committed();
    while (true) {
      const int position = LastSnapshot(capacity_, pool_, keys, hit.committed());
      if (position == hit.committed()) break;
      hit = SequencePages::Find(capacity_, pool_, keys.first(position / capacity_.page_tokens));
    }
    admission.snapshots =
        SnapshotPlaces::Choose(capacity_, sequence.prompt_length, hit.committed(), shared);
  }
  admission.pages =
      hit.CountUnheld(pool_) + hit.PagesToGrow(sequence.tokens.size()) + capacity_.state_pages;
  return admission;
}

void Scheduler::Admit(Sequence& sequence, AdmissionPlan admission, SteadyTime now) {
  queue_.erase(&sequence);
  running_.insert(std::ranges::upper_bound(running_, &sequence, ByRank()), &sequence);
  sequence.slot = free_slots_.back();
  free_slots_.pop_back();
  sequence.admitted_length = sequence.tokens.size();
  sequence.planned = admission.hit.committed();

  sequence.pages = std::move(admission.hit);
  sequence.pages.Share(pool_);
  if (capacity_.state_pages > 0) {
    sequence.state = SequenceState(capacity_, admission.snapshots,
                                   std::span(sequence.tokens).first(sequence.prompt_length),
                                   sequence.KeysUpTo(sequence.planned, capacity_),
                                   sequence.pages.PagesToGrow(sequence.admitted_length), pool_);
  }
  sequence.pages.Grow(sequence.admitted_length, pool_);
  plan_.resets.push_back(sequence.MakeReset());

  if (sequence.scheduled_at) return;
  sequence.scheduled_at = now;
  sequence.cached_tokens = sequence.planned;
  counts_.prompt_tokens += sequence.prompt_length;
  counts_.cached_tokens += sequence.cached_tokens;
  if (const TokenRequest& request = sequence.request; request.constraint) {
    sequence.mask_task = std::make_shared<MaskTask>(request);
    mask_tasks_.push_back(sequence.mask_task);
  }
}

// Planning.

const StepPlan* Scheduler::Plan(SteadyTime now) {
  NIBBLE_CHECK(steps_in_flight_.size() < Backend::kMaxOutstanding && !owes_masks());
  plan_.resets.clear();
  planned_rows_.reserve(running_.size());

  bool preempted = PreemptToGrow();
  preempted |= PreemptToAdmit();
  Grow();
  PlanDecodeRows();
  PlanPrompts(/*admit=*/!preempted, now);
  // A step that preempts admits nothing. If that leaves it empty, go straight on to the next.
  if (preempted && planned_rows_.empty()) return Plan(now);
  if (planned_rows_.empty()) return nullptr;

  plan_.rows.resize(planned_rows_.size());
  if (capacity_.state_pages > 0) PlanStates();
  steps_in_flight_.push_back(std::exchange(planned_rows_, {}));
  return &plan_;
}

void Scheduler::PlanRow(Sequence& sequence, int tokens) {
  if (plan_.rows.size() == planned_rows_.size()) plan_.rows.emplace_back();
  StepRow& row = plan_.rows[planned_rows_.size()];
  sequence.PlanRow(tokens, row);
  if (row.masked) masked_rows_.push_back(planned_rows_.size());
  planned_rows_.push_back({sequence.shared_from_this(), sequence.planned});
}

// Plans the recurrent states' reads, writes and snapshots. It comes last in a step, so that
// snapshots take only pages that nothing else needs, and so that no row resumes from a snapshot
// that this step writes.
void Scheduler::PlanStates() {
  for (size_t i = 0; i < planned_rows_.size(); ++i) {
    Sequence& sequence = *planned_rows_[i].sequence;
    StepRow& row = plan_.rows[i];
    if (const int position = sequence.state.PlanRow(row, pool_); position > 0) {
      const auto keys = sequence.KeysUpTo(position, capacity_);
      counts_.snapshots += sequence.state.TakeSnapshot(position, keys, row, pool_);
    }
  }
  for (const RowInFlight& row : planned_rows_) row.sequence->state.FinishStep(pool_);
}

// Gives each running sequence the pages for its next row. A decoding sequence takes one page at a
// time, and a long prompt replaces the pages that have left its sliding windows.
void Scheduler::Grow() {
  for (Sequence* sequence : running_) {
    if (sequence->wants_rows()) sequence->pages.Grow(sequence->WantedEnd(1), pool_);
  }
}

void Scheduler::PlanDecodeRows() {
  for (Sequence* sequence : running_) {
    if (sequence->wants_rows() && sequence->decoding()) PlanRow(*sequence, 1);
  }
}

// Results.

std::vector<RequestUpdate> Scheduler::Commit(StepResult result) {
  NIBBLE_CHECK(!steps_in_flight_.empty() && steps_in_flight_.front().size() == result.rows.size());
  const std::vector<RowInFlight> rows = std::move(steps_in_flight_.front());
  steps_in_flight_.pop_front();

  std::vector<RequestUpdate> updates;
  updates.reserve(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    Sequence& sequence = *rows[i].sequence;
    if (sequence.ended) {
      ++counts_.dropped_rows;
      continue;
    }
    if (result.rows[i].non_finite_logits) {
      updates.push_back(AbortForNonFiniteLogits(sequence));
      continue;
    }
    // The pages of a sequence that was preempted meanwhile may belong to another by now, so they
    // are not cached. Its results are still good.
    const int end = rows[i].end;
    if (sequence.running()) sequence.pages.Commit(end, sequence.KeysUpTo(end, capacity_), pool_);
    RequestUpdate update = sequence.Accept(std::move(result.rows[i]), end);
    counts_.generated_tokens += update.tokens.size();
    if (update.finish) {
      End(sequence);
    } else if (sequence.mask_task && !update.tokens.empty()) {
      sequence.mask_task->Follow(sequence.tokens.back());
      mask_tasks_.push_back(sequence.mask_task);
    }
    if (update.finish || !update.tokens.empty() || !update.prompt_scores.empty()) {
      updates.push_back(std::move(update));
    }
  }
  return updates;
}

}  // namespace nibble
