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

Capacity WithStepsOf(int tokens, Capacity capacity) {
  if (tokens > 0) {
    capacity.max_batch_tokens =
        std::min(capacity.max_batch_tokens, std::max(tokens, capacity.slots));
  }
  return capacity;
}

}  // namespace

Scheduler::Scheduler(const Capacity& capacity, bool prefix_cache, int paced_step_tokens)
    : backend_capacity_(capacity),
      capacity_(WithStepsOf(paced_step_tokens, capacity)),
      longest_sequence_(capacity.LongestSequence()),
      prefix_cache_(prefix_cache),
      pool_(capacity.pages),
      images_(capacity_),
      policy_(capacity_) {
  NIBBLE_CHECK(capacity.pages > 0 && capacity.page_tokens > 0);
  NIBBLE_CHECK(capacity.slots > 0 && capacity.max_batch_tokens >= capacity.slots);
  NIBBLE_CHECK(capacity_.max_batch_tokens >= capacity.CutTokens());
  for (int slot = capacity.slots - 1; slot >= 0; --slot) free_slots_.push_back(slot);
}

std::vector<RequestId> Scheduler::PlannedRequests() const {
  std::vector<RequestId> ids;
  ids.reserve(steps_in_flight_.back().rows.size());
  for (const RowInFlight& row : steps_in_flight_.back().rows)
    ids.push_back(row.sequence->request.id);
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
    images_.Abandon(*sequence);
    queue_.erase(sequence);
  }
}

void Scheduler::Resume(RequestId id) {
  if (Sequence* sequence = Find(id)) {
    sequence->paused = false;
    QueueIfItWantsRows(*sequence);
  }
}

std::optional<RequestUpdate> Scheduler::PixelsMade(RequestId id) {
  Sequence* sequence = Find(id);
  if (sequence == nullptr || images_.Failure(*sequence).ok()) return std::nullopt;
  return Abort(*sequence, images_.Failure(*sequence));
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
  images_.Abandon(sequence);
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
    ReleaseProtectedSnapshot();
    Preempt(*NextVictim(nullptr));
    HoldProtectedSnapshot();
    preempted = true;
  }
  return preempted;
}

// How many pages are missing to admit the sequence, while the others go on for that many steps.
int Scheduler::PagesShortOfAdmitting(const Sequence& sequence, int steps) const {
  return PlanAdmission(sequence).pages + PagesToGrow(steps) - pool_.available();
}

bool Scheduler::MustPreemptToAdmit() const {
  if (queue_.empty()) return false;
  const Sequence& head = **queue_.begin();
  if (head.rows_in_flight > 0 || !NextVictim(&head)) return false;
  const int missing = PagesShortOfAdmitting(head, 1);
  if (missing <= 0 && !free_slots_.empty()) return false;

  // Nobody is preempted if even all who yield could not make enough room.
  int yielded = 0;
  for (const Sequence* sequence : running_) {
    if (!YieldsTo(*sequence, head)) continue;
    const int growth = sequence->pages.PagesToGrow(sequence->WantedEnd(1));
    yielded += sequence->pages.size() + capacity_.state_pages + std::max(growth, 1);
  }
  return yielded >= missing;
}

bool Scheduler::PreemptToAdmit() {
  if (!MustPreemptToAdmit()) return false;
  Sequence& head = **queue_.begin();
  head.has_preempted = true;
  // The head is admitted in the next step, so the room must outlast that step's growth too.
  while (Sequence* victim = NextVictim(&head)) {
    Preempt(*victim);
    if (PagesShortOfAdmitting(head, 2) <= 0) break;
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
  sequence.has_preempted = false;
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
  sequence.draft_score = policy_.score_of_new_request();
  counts_.prompt_tokens += sequence.prompt_length;
  counts_.cached_tokens += sequence.cached_tokens;
  if (const TokenRequest& request = sequence.request; request.constraint) {
    sequence.mask_task = std::make_shared<MaskTask>(request, !capacity_.draft_counts.empty());
    mask_tasks_.push_back(sequence.mask_task);
  }
}

// Planning.

const StepPlan* Scheduler::Plan(SteadyTime now) {
  NIBBLE_CHECK(steps_in_flight_.size() < Backend::kMaxOutstanding && !owes_masks());
  HoldProtectedSnapshot();
  const StepPlan* plan = PlanStep(now);
  ReleaseProtectedSnapshot();
  return plan;
}

const StepPlan* Scheduler::PlanStep(SteadyTime now) {
  if (IsProtectedSnapshotInFlight() && PagesToGrow(1) > pool_.available()) return nullptr;
  // Drafts in flight may hold pages that they will not need. Nobody is preempted for those.
  if (HasDraftsInFlight() && (PagesToGrow(1) > pool_.available() || MustPreemptToAdmit())) {
    return nullptr;
  }
  plan_.resets.clear();
  plan_.tower.reset();
  planned_.rows.reserve(running_.size());

  bool preempted = PreemptToGrow();
  preempted |= PreemptToAdmit();
  Grow();
  PlanDecodeRows();
  const size_t decode_rows = planned_.rows.size();
  PlanPrompts(/*admit=*/!preempted, now);
  images_.FinishStep();
  counts_.encoded_images = images_.encoded_images();
  // A step that preempts admits nothing. If that leaves it empty, go straight on to the next.
  if (planned_.rows.empty() && !plan_.tower) return preempted ? Plan(now) : nullptr;

  plan_.rows.resize(planned_.rows.size());
  if (!capacity_.draft_counts.empty() && plan_.rows.size() == decode_rows && !plan_.tower) {
    // The pages that a preemption has freed are meant for others.
    planned_.decode = {.rows = static_cast<int>(decode_rows),
                       .drafts = preempted ? 0 : PlanDrafts()};
    for (const StepRow& row : plan_.rows) {
      planned_.decode->context += row.position;
      wants_drafts_ |= row.masked && row.drafts > 0;
    }
  }
  if (capacity_.state_pages > 0) PlanStates();
  steps_in_flight_.push_back(std::exchange(planned_, {}));
  return &plan_;
}

void Scheduler::PlanRow(Sequence& sequence, int tokens) {
  if (plan_.rows.size() == planned_.rows.size()) plan_.rows.emplace_back();
  StepRow& row = plan_.rows[planned_.rows.size()];
  sequence.PlanRow(tokens, row);
  images_.PlanRow(sequence, row);
  if (row.masked) masked_rows_.push_back(planned_.rows.size());
  planned_.rows.push_back({.sequence = sequence.shared_from_this(),
                           .end = sequence.planned,
                           .has_slack = row.slack > 0,
                           .grade = Acceptance::GradeOf(sequence.draft_score)});
}

// Gives each running sequence the pages for its next row. A decoding sequence takes one page at a
// time, and a long prompt replaces the pages that have left its sliding windows.
void Scheduler::Grow() {
  for (Sequence* sequence : running_) {
    if (!sequence->wants_rows()) continue;
    if (sequence->decoding()) {
      sequence->pages.TryToGrow(sequence->WantedEnd(1), pool_);
    } else {
      sequence->pages.Grow(sequence->WantedEnd(1), pool_);
    }
  }
}

// A sequence lacks pages here only if drafts or a large step are in flight. It then waits for them.
void Scheduler::PlanDecodeRows() {
  for (Sequence* sequence : running_) {
    if (!sequence->wants_rows() || !sequence->decoding()) continue;
    const bool has_pages = sequence->slack > 0
                               ? MakeRoomAfterDrafts(*sequence)
                               : sequence->pages.TryToGrowPastLimit(sequence->planned + 1, pool_);
    if (has_pages) PlanRow(*sequence, 1);
  }
}

// Results.

std::vector<RequestUpdate> Scheduler::Commit(StepResult result, double seconds) {
  NIBBLE_CHECK(!steps_in_flight_.empty());
  const StepInFlight step = std::move(steps_in_flight_.front());
  steps_in_flight_.pop_front();
  NIBBLE_CHECK(step.rows.size() == result.rows.size());
  if (step.decode) policy_.RecordStep(*step.decode, seconds);

  std::vector<RequestUpdate> updates;
  updates.reserve(step.rows.size());
  for (size_t i = 0; i < step.rows.size(); ++i) {
    if (step.rows[i].sequence->ended) {
      ++counts_.dropped_rows;
      continue;
    }
    RequestUpdate update = CommitRow(step.rows[i], std::move(result.rows[i]));
    if (update.finish || !update.tokens.empty() || !update.prompt_scores.empty()) {
      updates.push_back(std::move(update));
    }
  }
  return updates;
}

RequestUpdate Scheduler::CommitRow(const RowInFlight& row, RowResult result) {
  Sequence& sequence = *row.sequence;
  if (result.non_finite_logits) return AbortForNonFiniteLogits(sequence);
  RecordAcceptance(row, result);
  const int row_end = row.end + (row.has_slack ? sequence.last_accepted : 0);
  RequestUpdate update = sequence.Accept(std::move(result), row_end, row.drafts);
  counts_.generated_tokens += update.tokens.size();

  // The pages of a sequence that was preempted meanwhile may belong to another by now, so they are
  // not cached. Its results are still good.
  if (sequence.running()) {
    const int end = row_end + sequence.last_accepted;
    sequence.pages.Commit(end, sequence.KeysUpTo(end, capacity_), pool_);
    if (row.drafts > 0) sequence.pages.Shrink(sequence.planned + sequence.slack, pool_);
  }
  if (update.finish) {
    End(sequence);
  } else if (sequence.mask_task && !update.tokens.empty()) {
    sequence.mask_task->Follow(std::span(sequence.tokens).last(update.tokens.size()));
    mask_tasks_.push_back(sequence.mask_task);
  }
  return update;
}

}  // namespace nibble
