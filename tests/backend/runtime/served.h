// The real scheduler on a real back end.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <optional>

#include "server/scheduler/scheduler.h"
#include "tests/backend/runtime/models.h"

namespace nibble::test {

// Shows a back end with fewer pages than it has.
class Cramped final : public Backend {
 public:
  Cramped(Backend& backend, int pages) : backend_(backend), capacity_(backend.capacity()) {
    capacity_.pages = pages;
  }
  const Capacity& capacity() const override { return capacity_; }
  const BackendInfo& info() const override { return backend_.info(); }
  absl::Status Forward(const StepPlan& plan) override { return backend_.Forward(plan); }
  absl::Status Sample(std::span<const RowMask> masks) override { return backend_.Sample(masks); }
  absl::StatusOr<std::optional<MaskedDrafts>> Drafts() override { return backend_.Drafts(); }
  absl::StatusOr<bool> IdleUntilSample() override { return backend_.IdleUntilSample(); }
  absl::StatusOr<std::optional<StepResult>> Wait(absl::Time deadline) override {
    return backend_.Wait(deadline);
  }

 private:
  Backend& backend_;
  Capacity capacity_;
};

// It keeps two steps outstanding.
class Served {
 public:
  Served(Backend& backend, bool prefix_cache)
      : backend_(backend), scheduler_(backend.capacity(), prefix_cache) {}

  void Add(TokenRequest request) { scheduler_.Add(std::move(request)); }
  void Add(RequestId id, const TestModel::Case& entry, bool score_prompt, int priority = 0) {
    scheduler_.Add(
        {.id = id,
         .prompt = entry.prompt_ids,
         .prefix_keys = MakePrefixKeys(entry.prompt_ids, "", backend_.capacity().page_tokens),
         .priority = priority,
         .max_tokens = static_cast<int>(entry.greedy_ids.size()),
         .logprobs = true,
         .prompt_logprobs = score_prompt});
  }

  // Until `done`, or until nothing is left.
  absl::Status Run(const std::function<bool()>& done = [] { return false; }) {
    while (!done()) {
      const bool has_room = outstanding_ < Backend::kMaxOutstanding;
      if (const StepPlan* plan = has_room ? scheduler_.Plan(SteadyTime()) : nullptr) {
        RETURN_IF_ERROR(backend_.Forward(*plan));
        for (const StepRow& row : plan->rows) computed_tokens += std::ssize(row.tokens);
        ++outstanding_;
        continue;
      }
      if (outstanding_ == 0) break;
      --outstanding_;
      ASSIGN_OR_RETURN(std::optional<StepResult> result, backend_.Wait(absl::InfiniteFuture()));
      for (const RequestUpdate& update : scheduler_.Commit(*std::move(result))) {
        for (const ScoredToken& t : update.prompt_scores) outputs[update.id].prompt.push_back(t);
        accepted_drafts += std::max<int>(std::ssize(update.tokens) - 1, 0);
        for (const ScoredToken& t : update.tokens) outputs[update.id].generated.push_back(t);
      }
    }
    return scheduler_.Audit();
  }

  const SchedulerCounts& counts() const { return scheduler_.counts(); }
  std::map<RequestId, Output> outputs;
  int accepted_drafts = 0;
  int64_t computed_tokens = 0;

 private:
  Backend& backend_;
  Scheduler scheduler_;
  int outstanding_ = 0;
};

inline void ExpectContinuation(const Output& output, const TestModel::Case& entry,
                               double tolerance) {
  ASSERT_EQ(output.ids(), entry.greedy_ids);
  for (size_t i = 0; i < entry.greedy_ids.size(); ++i) {
    EXPECT_NEAR(output.generated[i].logprob, entry.greedy_logprobs[i], tolerance) << i;
  }
}

}  // namespace nibble::test
