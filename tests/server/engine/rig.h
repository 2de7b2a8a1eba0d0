#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/scheduler/scheduler.h"
#include "tests/server/engine/fake_backend.h"

namespace nibble::test {

// `length` tokens below 256. Prompts of one theme begin alike, and others do not.
std::vector<TokenId> Prompt(int length, int theme);
// A request whose prompt has its id as the theme.
TokenRequest Request(RequestId id, int prompt_length, int max_tokens, int priority = 0);

// A scheduler joined to a fake back end, stepped by hand. It audits after every call, and compares
// each output with the model's, so a test needs to assert only on what is particular to it.
class Rig {
 public:
  explicit Rig(const Capacity& capacity, bool prefix_cache = true, int vocabulary_size = 256,
               int paced_step_tokens = 0);

  void Add(TokenRequest request, const std::string& salt = "");
  void Cancel(RequestId id);
  void Pause(RequestId id);
  void Resume(RequestId id);

  // Plans and starts a step. It returns each row as "position+tokens", as in "9+1 0+16", and
  // nothing if there is nothing to plan. Slack and drafts show as in "9~3+1d2", and the tower's
  // piece as in "t0-40".
  std::string Start();
  void Finish();       // Commits the oldest step.
  std::string Step();  // Both.
  // Runs the oldest mask task, if any is due.
  bool MakeMask();
  bool MakePixels();  // The same for an image.
  // Makes the masks of the newest step's drafts, for the rows that have their first.
  void MakeDraftMasks();
  // Gives the newest step the masks that are ready. Start and Finish do so when they must.
  void Sample();
  // Runs all that is left, two steps at a time, and checks that it ends and leaks nothing.
  void Drain();

  const StepPlan& plan() const { return plan_; }  // The last one started.
  bool masks_are_due() const { return !mask_tasks_.empty(); }
  bool pixels_are_due() const { return !pixel_tasks_.empty(); }
  int outstanding() const { return outstanding_.size(); }
  const std::set<RequestId>& live() const { return live_; }
  SchedulerLoad load() const { return scheduler_.load(); }
  const SchedulerCounts& counts() const { return scheduler_.counts(); }

  FakeBackend backend;
  double draft_seconds = 0.1;  // What a draft adds to a step of one second.
  std::map<RequestId, Completion> outputs;
  std::map<RequestId, int> cached_tokens;
  int64_t computed_tokens = 0;  // Of all rows, without their drafts.
  std::vector<RequestId> finish_order;
  std::vector<RequestUpdate> runs;  // The updates that had several tokens.

 private:
  void Audit() const;
  void TakeMaskTasks();

  Scheduler scheduler_;
  StepPlan plan_;
  std::deque<double> outstanding_;  // The steps' times.
  std::deque<std::shared_ptr<MaskTask>> mask_tasks_;
  std::deque<std::weak_ptr<PixelTask>> pixel_tasks_;
  std::set<RequestId> live_;
  std::map<RequestId, Completion> expected_;
};

}  // namespace nibble::test
