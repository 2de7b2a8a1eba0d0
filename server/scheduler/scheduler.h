#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "backend/backend.h"
#include "server/scheduler/draft_policy.h"
#include "server/scheduler/image_encoder.h"
#include "server/scheduler/page_pool.h"
#include "server/scheduler/request.h"
#include "server/scheduler/sequence.h"

namespace nibble {

// Continuous batching: decides what each step computes, and owns the KV cache's pages and the
// batch's slots. docs/scheduling.md has the rules. It has no threads, clock or I/O, so the same
// calls always give the same plans.
class Scheduler {
 public:
  // If `paced_step_tokens` is not 0, a step has more tokens than that only while no request is
  // generating.
  Scheduler(const Capacity& capacity, bool prefix_cache, int paced_step_tokens = 0);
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
  // Null if nothing can run until the next Commit, Add, Cancel, Pause, Resume, MaskMade or
  // PixelsMade. `now` is only recorded, as RequestUpdate::scheduled_at.
  const StepPlan* Plan(SteadyTime now);
  // The requests that have a row in the last plan. Call it before that plan's Commit.
  std::vector<RequestId> PlannedRequests() const;
  // Takes in the result of the oldest step in flight, and the time that it took.
  std::vector<RequestUpdate> Commit(StepResult result, double seconds = 0);

  // Returns the tasks whose next mask can be made now. Run each, on any thread, and then call
  // MaskMade.
  std::vector<std::shared_ptr<MaskTask>> TakeMaskTasks();
  // If the task failed, this ends the request and returns its last update.
  std::optional<RequestUpdate> MaskMade(RequestId id);
  // If the last plan has masked rows, TakeMasks must come before its Commit and the next Plan.
  bool owes_masks() const { return !masked_rows_.empty(); }
  // Whether some of those rows have drafts, for which SetDrafts has yet to be called.
  bool wants_drafts() const { return wants_drafts_; }
  void SetDrafts(MaskedDrafts drafts);
  // Returns the tasks for those drafts that can run now, on any thread. A row whose task has not
  // ended by TakeMasks verifies fewer drafts.
  std::vector<std::shared_ptr<DraftMaskTask>> TakeDraftMaskTasks();
  bool HasAllMasks() const;
  // Returns the argument of Backend::Sample, which is valid until that step's Commit. A row whose
  // first mask is not ready gets none, and computes its last position again once that is ready.
  std::vector<RowMask> TakeMasks();

  // Returns the images that are to be decoded now. Run each task that has not expired, on any
  // thread, and then call PixelsMade.
  std::vector<std::weak_ptr<PixelTask>> TakePixelTasks() { return images_.TakeTasks(); }
  // If the task failed, this ends the request and returns its last update.
  std::optional<RequestUpdate> PixelsMade(RequestId id);

  SchedulerLoad load() const;
  const SchedulerCounts& counts() const { return counts_; }

  // Checks all the bookkeeping, in time proportional to pages and requests. For tests.
  absl::Status Audit() const;

 private:
  struct RowInFlight {
    std::shared_ptr<Sequence> sequence;
    int end = 0;  // The position after its last token, if no draft in flight is accepted.
    bool has_slack = false;
    int drafts = 0;
    int grade = 0;  // Of the sequence's score, when the row was planned.
    std::shared_ptr<DraftMaskTask> draft_masks;
  };
  struct StepInFlight {
    bool verifies() const { return decode && decode->drafts > 0; }

    std::vector<RowInFlight> rows;
    std::optional<DecodeStep> decode;  // Set if there is a drafter, and the step only decodes.
  };
  // What it would take to admit a waiting sequence now.
  struct AdmissionPlan {
    SequencePages hit;  // The pages that the prefix cache has for it.
    SnapshotPlaces snapshots;
    int pages = 0;  // How many of the pool's available pages it would take.
  };
  // A sequence that could get a row of known tokens in this step.
  struct Prompt {
    Sequence* sequence;
    Chunk chunk;                             // The most that the row could take.
    std::optional<AdmissionPlan> admission;  // Set if the sequence is waiting.
  };
  // What waiting sequences that were passed over will need. Those behind them may not take it.
  struct Reserved {
    void Add(const Prompt& prompt) {
      if (!prompt.admission) return;
      ++slots;
      pages += prompt.admission->pages;
    }

    int slots = 0, pages = 0;
  };
  class PromptOrder;
  using Queue = std::set<Sequence*, ByRank>;

  Sequence* Find(RequestId id);
  void QueueIfItWantsRows(Sequence& sequence);
  RequestUpdate Abort(Sequence& sequence, absl::Status failure);
  RequestUpdate AbortForNonFiniteLogits(Sequence& sequence);
  void End(Sequence& sequence);

  int PagesToGrow(int steps) const;
  Sequence* NextVictim(const Sequence* newcomer) const;
  bool PreemptToGrow();
  bool MustPreemptToAdmit() const;
  bool PreemptToAdmit();
  int PagesShortOfAdmitting(const Sequence& sequence, int steps) const;
  void Preempt(Sequence& sequence);
  void ReleaseSlotAndPages(Sequence& sequence);

  AdmissionPlan PlanAdmission(const Sequence& sequence) const;
  void Admit(Sequence& sequence, AdmissionPlan admission, SteadyTime now);

  const StepPlan* PlanStep(SteadyTime now);
  void Grow();
  void PlanDecodeRows();
  void PlanRow(Sequence& sequence, int tokens);
  RequestUpdate CommitRow(const RowInFlight& row, RowResult result);

  bool ProtectsSnapshot() const;
  Sequence* ProtectedSequence() const;
  void HoldProtectedSnapshot();
  void ReleaseProtectedSnapshot();
  bool IsProtectedSnapshotInFlight() const;
  int PagesForProtection(const Sequence& newcomer, const SnapshotPlaces& places) const;
  int PagesToResume() const;
  void PlanStates();

  bool HasDraftsInFlight() const;
  bool MakeRoomAfterDrafts(Sequence& sequence);
  int PlanDrafts();
  void RecordAcceptance(const RowInFlight& row, const RowResult& result);

  void PlanPrompts(bool admit, SteadyTime now);
  bool MayTakeLargeStep() const;
  void PlanPromptRow(Sequence& sequence, const Chunk& chunk);
  bool PlanImageWork(Sequence& sequence, int position, PromptOrder& order, Reserved reserved,
                     StepBudget& budget, SteadyTime now);
  void LetShortPromptsOvertake(const Prompt& long_prompt, PromptOrder& order, Reserved reserved,
                               StepBudget& budget, SteadyTime now);
  std::optional<Prompt> NextPrompt(PromptOrder& order, Reserved reserved) const;
  Chunk NextChunk(const Sequence& sequence, int position, const SnapshotPlaces& snapshots) const;
  void AdmitIfWaiting(Prompt& prompt, SteadyTime now);

  const Capacity backend_capacity_;
  // The same with the tokens of a paced step, for which admission provides a window's pages.
  const Capacity capacity_;
  const int longest_sequence_;
  const bool prefix_cache_;
  PagePool pool_;
  ImageEncoder images_;
  std::optional<PageId> protected_snapshot_;  // It is held only during Plan.
  std::vector<int> free_slots_;

  std::map<RequestId, std::shared_ptr<Sequence>> sequences_;
  std::vector<Sequence*> running_;  // By rank.
  Queue queue_;                     // The sequences that want rows and have no slot.
  int64_t arrivals_ = 0;

  StepPlan plan_;         // Kept from step to step, so that its rows need not allocate.
  StepInFlight planned_;  // The step being planned.
  std::deque<StepInFlight> steps_in_flight_;
  DraftPolicy policy_;
  std::vector<DraftPolicy::Row> policy_rows_;
  std::vector<size_t> masked_rows_;  // The newest step's masked rows, until TakeMasks.
  bool wants_drafts_ = false;
  MaskedDrafts masked_drafts_;  // Of those rows, from SetDrafts until their tasks are made.
  std::vector<std::shared_ptr<MaskTask>> mask_tasks_;
  SchedulerCounts counts_;
};

}  // namespace nibble
