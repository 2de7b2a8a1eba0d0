#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "backend/backend.h"
#include "server/scheduler/page_pool.h"
#include "server/scheduler/request.h"
#include "server/scheduler/sequence.h"

namespace nibble {

// Decides what each step computes, and owns the pages and slots; docs/scheduling.md has the rules.
// It has no threads, clock or I/O, so the same calls always give the same plans.
class Scheduler {
 public:
  Scheduler(const Capacity& capacity, bool prefix_cache);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  // The request must have passed CheckRequest.
  void Add(TokenRequest request);
  // These three ignore an id that is unknown or has ended.
  void Cancel(RequestId id);
  void Pause(RequestId id);
  void Resume(RequestId id);
  // Ends every request, and returns their last updates.
  std::vector<RequestUpdate> AbortAll();

  // The next step, valid until the next call; it must be run, and its result committed in order.
  // Null if nothing can run until the next Commit, Add, Cancel, Pause, Resume or MaskMade. `now`
  // is only recorded, as RequestUpdate::scheduled_at.
  const StepPlan* Plan(SteadyTime now);
  // Those of the last plan, until its Commit.
  std::vector<RequestId> PlannedRequests() const;
  // Takes in the result of the oldest step in flight.
  std::vector<RequestUpdate> Commit(StepResult result);

  // The tasks that Plan and Commit have made due. Run each, on any thread, and then call MaskMade.
  std::vector<std::shared_ptr<MaskTask>> TakeMaskTasks();
  // If the task failed, this ends the request and returns its last update.
  std::optional<RequestUpdate> MaskMade(RequestId id);
  // If the last plan has masked rows, TakeMasks must come before its Commit and the next Plan.
  bool owes_masks() const { return !masked_rows_.empty(); }
  bool HasAllMasks() const;
  // The argument of Backend::Sample, valid until that step's Commit. A row whose mask is not ready
  // gets none, and repeats its last position once it is.
  std::vector<RowMask> TakeMasks();

  SchedulerLoad load() const;
  const SchedulerCounts& counts() const { return counts_; }

  // Checks all the bookkeeping, in time proportional to pages and requests. For tests.
  absl::Status Audit() const;

 private:
  struct RowInFlight {
    std::shared_ptr<Sequence> sequence;
    int end;  // The position after its last token.
  };
  // What it would take to admit a waiting sequence now.
  struct Admission {
    SequencePages hit;  // From the prefix cache.
    SnapshotPlaces snapshots;
    int pages = 0;  // How many fewer would be available.
  };

  Sequence* Find(RequestId id);
  void QueueIfItWantsRows(Sequence& sequence);
  RequestUpdate Abort(Sequence& sequence, absl::Status failure);
  RequestUpdate AbortForNonFiniteLogits(Sequence& sequence);
  void End(Sequence& sequence);

  int PagesToGrow(int steps) const;
  Sequence* NextVictim(const Sequence* newcomer) const;
  bool PreemptToGrow();
  bool PreemptToAdmit();
  void Preempt(Sequence& sequence);
  void ReleaseSlotAndPages(Sequence& sequence);

  Admission Appraise(const Sequence& sequence) const;
  void Admit(Sequence& sequence, Admission admission, SteadyTime now);

  void Grow();
  void PlanDecodeRows();
  Chunk NextChunk(const Sequence& sequence, int position, const SnapshotPlaces& snapshots) const;
  void PlanPrompts(bool admit, SteadyTime now);
  void PlanRow(Sequence& sequence, int tokens);
  void PlanStates();

  const Capacity capacity_;
  const int longest_sequence_;
  const bool prefix_cache_;
  PagePool pool_;
  std::vector<int> free_slots_;

  std::map<RequestId, std::shared_ptr<Sequence>> sequences_;
  std::vector<Sequence*> running_;     // By rank.
  std::set<Sequence*, ByRank> queue_;  // Those that have no slot and want rows.
  int64_t arrivals_ = 0;

  StepPlan plan_;  // Kept from step to step, so that its rows need not allocate.
  std::vector<RowInFlight> planned_rows_;  // Of the step being planned.
  std::deque<std::vector<RowInFlight>> steps_in_flight_;
  std::vector<size_t> masked_rows_;  // Of the newest step, until TakeMasks.
  std::vector<std::shared_ptr<MaskTask>> mask_tasks_;
  SchedulerCounts counts_;
};

}  // namespace nibble
