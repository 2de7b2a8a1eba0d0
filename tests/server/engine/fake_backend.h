#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "tests/server/engine/fake_model.h"
#include "tests/server/engine/fake_tower.h"

namespace nibble::test {

// Runs a FakeModel as a device runs a real one: it writes a hash for each token into the row's
// pages of each group, and knows of earlier tokens only what it reads through the page tables,
// within each window, and in the pages of its state. No window may be 1, which would leave it
// nothing to read. It refuses a plan that breaks any rule of backend/step.h. Every method is
// thread-safe.
class FakeBackend : public Backend {
 public:
  static inline const Capacity kDefaultCapacity{
      .pages = 256, .page_tokens = 16, .slots = 8, .max_context = 1024, .max_batch_tokens = 64};

  // It drafts only if the capacity has draft_counts.
  struct Drafter {
    int percent_right = 100;
    bool guesses = false;  // Whether it sets RowResult::guessed.
  };

  explicit FakeBackend(const Capacity& capacity = kDefaultCapacity, int vocabulary_size = 256);

  const Capacity& capacity() const override { return capacity_; }
  const BackendInfo& info() const override { return info_; }
  absl::Status Forward(const StepPlan& plan) override;
  absl::Status Sample(std::span<const RowMask> masks) override;
  absl::StatusOr<std::optional<MaskedDrafts>> Drafts() override;
  absl::StatusOr<bool> IdleUntilSample() override;
  absl::StatusOr<std::optional<StepResult>> Wait(absl::Time deadline) override;

  // What the request must give, however it is batched, cached or preempted.
  Completion Expected(const TokenRequest& request) const;

  // Makes every output, or that of one prompt, begin with these tokens; min_tokens still holds.
  void Script(const std::vector<TokenId>& output) { Script({}, output); }
  void Script(const std::vector<TokenId>& prompt, const std::vector<TokenId>& output);

  void SetDrafter(const Drafter& drafter);

  // From now on, a row that samples this position reports logits that are not finite.
  void SpoilLogitsAt(int position);

  // The gate: while it is closed steps start, but only those let through end. Engine::Stop waits
  // for the steps under way, so open it first.
  void CloseGate();
  void LetThrough(int steps);
  void OpenGate();
  // With the default of 0, a step is done when Forward returns, as on a CPU.
  void SetStepTime(absl::Duration time);
  // From now on Forward and Wait return this error, even behind a closed gate.
  void Fail(const absl::Status& error);

  int steps_started() const;
  int64_t tokens_computed() const;
  // False if that many have not started within a minute.
  [[nodiscard]] bool AwaitStepsStarted(int steps) const;

 private:
  struct Slot {
    std::optional<SlotReset> state;
    TokenId last_sampled = 0;
    int last_sampled_position = -1;
    // These describe its last row.
    int last_step = -1;
    int drafts = 0;
    std::optional<int> accepted;        // Set if it sampled.
    std::optional<TokenId> next_token;  // Set if it was not meant to, and there is a drafter.
  };
  // Both are masked by the group, so that one group's page is of no use to another. In a state's
  // page they are the contexts before and after its last token, masked by the page's place.
  struct Cell {
    FakeModel::Context before = 0;  // Stands for what lies before a window.
    uint64_t value = 0;
  };
  struct ComputedRow {
    StepRow row;
    bool verifies;
    int position;  // Of its first sample.
    std::vector<TokenId> drafts;
    std::vector<Cell> states;  // Before each sample.
  };
  struct Outstanding {
    StepResult result;
    absl::Time done_at;
  };

  static bool Verifies(const StepPlan& plan);
  int TruePosition(const StepRow& row) const;
  absl::Status CheckPlan(const StepPlan& plan) const;
  absl::Status CheckVerifyingStep(const StepPlan& plan) const;
  absl::Status CheckRow(const StepRow& row, bool slot_is_reset) const;
  absl::Status CheckState(const StepRow& row) const;
  Cell& CellAt(const StepRow& row, size_t group, int position);
  FakeModel::Context ReadContext(const StepRow& row, size_t group);
  FakeModel::Context ReadState(const StepRow& row) const;
  void WriteState(const std::vector<int32_t>& pages, Cell state);
  TokenId Draft(FakeModel::Context context, int position, int prompt_length, SlotReset& slot) const;
  ComputedRow Compute(const StepRow& row, bool verifies, RowResult& result);
  void Accept(const ComputedRow& computed, RowMask masks, RowResult& result);
  RowResult Run(const StepRow& row, size_t index, bool verifies);

  const Capacity capacity_;
  const BackendInfo info_;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  FakeModel model_;
  FakeTower tower_;
  std::vector<std::vector<Cell>> cells_;  // [pages][the most tokens in a page]
  std::vector<Slot> slots_;
  std::deque<Outstanding> outstanding_;
  // The newest step's masked rows and their indices, until Sample.
  std::vector<std::pair<size_t, ComputedRow>> masked_;
  Drafter drafter_;
  std::optional<int> gate_;  // If closed, how many steps may still end.
  std::optional<int> non_finite_at_;
  absl::Duration step_time_;
  absl::Status failure_;
  int steps_started_ = 0;
  int64_t tokens_computed_ = 0;
};

}  // namespace nibble::test
