#include "server/engine/engine.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>

#include "tests/server/engine/fake_constraint.h"
#include "tests/server/engine/rig.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using std::chrono::steady_clock;

// All that the sink has been told.
struct Told {
  std::map<RequestId, Completion> outputs;
  std::map<RequestId, RequestUpdate> last_updates;
  std::vector<StepStats> steps;
  EngineReport last;
};

TokenRequest Constrained(RequestId id, int max_tokens, FakeConstraint::Hook hook = {}) {
  TokenRequest request = Request(id, 4, max_tokens);
  request.constraint = std::make_shared<FakeConstraint>(256, std::move(hook));
  return request;
}

class EngineTest : public testing::Test {
 protected:
  ~EngineTest() override { backend_.OpenGate(); }

  // Waits for the condition, and returns what had been told by then.
  Told Await(const std::function<bool(Told&)>& condition) {
    std::unique_lock lock(mutex_);
    EXPECT_TRUE(changed_.wait_for(lock, std::chrono::minutes(1), [&] { return condition(told_); }));
    return told_;
  }
  Told AwaitFinish(RequestId id) {
    return Await([&](Told& told) { return told.outputs[id].finish.has_value(); });
  }
  Told AwaitLoad(int running, int waiting) {
    return Await([&](Told& told) {
      return told.last.load.running == running && told.last.load.waiting == waiting;
    });
  }

  void Record(EngineReport report) {
    const std::lock_guard lock(mutex_);
    EXPECT_OK(told_.last.failure) << "a failure must be the last report";
    for (const RequestUpdate& update : report.updates) {
      EXPECT_FALSE(told_.outputs[update.id].finish);
      told_.outputs[update.id].Append(update);
      told_.last_updates[update.id] = update;
      if (on_update_) on_update_(update);
    }
    if (report.step) told_.steps.push_back(*report.step);
    told_.last = std::move(report);
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  Told told_;
  std::function<void(const RequestUpdate&)> on_update_;
  FakeBackend backend_;
  Engine engine_{backend_, {}, [this](EngineReport report) { Record(std::move(report)); }};
};

TEST_F(EngineTest, AfterStepsWaitsForThoseOfACancelledRequest) {
  backend_.CloseGate();
  ASSERT_OK(engine_.Submit(Request(1, 4, 100)));
  ASSERT_TRUE(backend_.AwaitStepsStarted(2));
  engine_.Cancel(1);
  std::promise<size_t> steps_before;
  engine_.AfterSteps([&] { steps_before.set_value(told_.steps.size()); });
  backend_.OpenGate();
  const size_t steps = steps_before.get_future().get();

  std::promise<void> idle;
  engine_.AfterSteps([&] { idle.set_value(); });
  idle.get_future().wait();
  engine_.Stop();
  EXPECT_EQ(steps, backend_.steps_started());
}

TEST_F(EngineTest, ReportsTokensStepsAndCounts) {
  const SteadyTime before = steady_clock::now();
  TokenRequest request = Request(1, 70, 3);
  request.prefix_keys = MakePrefixKeys(request.prompt, "", 16);
  ASSERT_OK(engine_.Submit(request));
  Told told = AwaitFinish(1);
  EXPECT_TRUE(told.outputs[1] == backend_.Expected(request));
  EXPECT_GE(told.last_updates[1].scheduled_at, before);
  ASSERT_EQ(told.steps.size(), 4);
  EXPECT_EQ(told.steps[0].tokens, 64);
  EXPECT_EQ(told.steps[0].path, LinearPath::kQmm);
  EXPECT_EQ(told.steps[3].tokens, 1);
  EXPECT_EQ(told.steps[3].path, LinearPath::kGemv);
  EXPECT_EQ(told.last.load.running, 0);
  EXPECT_EQ(told.last.load.cache_usage, 0);

  request.id = 2;
  ASSERT_OK(engine_.Submit(request));
  told = AwaitFinish(2);
  EXPECT_EQ(told.last_updates[2].cached_tokens, 64);
  EXPECT_EQ(told.last.counts.prompt_tokens, 140);
  EXPECT_EQ(told.last.counts.cached_tokens, 64);
  EXPECT_EQ(told.last.counts.generated_tokens, 6);
}

TEST_F(EngineTest, RefusesABadRequestAndServesTheNext) {
  EXPECT_THAT(engine_.Submit(Request(1, 1025, 1)), FailsWith("holds 1024"));
  ASSERT_OK(engine_.Submit(Request(2, 4, 1)));
  EXPECT_EQ(AwaitFinish(2).outputs.size(), 1);
}

TEST_F(EngineTest, KeepsTwoStepsOutstanding) {
  backend_.CloseGate();
  ASSERT_OK(engine_.Submit(Request(1, 4, 50)));
  for (int started = 2; started < 6; ++started) {
    ASSERT_TRUE(backend_.AwaitStepsStarted(started));
    EXPECT_EQ(backend_.steps_started(), started);
    backend_.LetThrough(1);
  }
}

TEST_F(EngineTest, DoesNotPlanAheadOfAStepThatIsDone) {
  backend_.Script({1, 2, 3});
  TokenRequest request = Request(1, 4, 50);
  request.eos_tokens = {3};
  ASSERT_OK(engine_.Submit(request));
  AwaitFinish(1);
  engine_.Stop();
  EXPECT_EQ(backend_.steps_started(), 3);
}

TEST_F(EngineTest, PlansAnArrivalBehindALongStep) {
  backend_.CloseGate();
  ASSERT_OK(engine_.Submit(Request(1, 4, 1)));
  ASSERT_TRUE(backend_.AwaitStepsStarted(1));
  ASSERT_OK(engine_.Submit(Request(2, 4, 1)));
  EXPECT_TRUE(backend_.AwaitStepsStarted(2));
}

TEST_F(EngineTest, TimesNoMomentTwice) {
  backend_.SetStepTime(absl::Milliseconds(5));
  const SteadyTime before = steady_clock::now();
  ASSERT_OK(engine_.Submit(Request(1, 4, 20)));
  double seconds = 0;
  for (const StepStats& step : AwaitFinish(1).steps) seconds += step.seconds;
  EXPECT_GT(seconds, 0.09);
  EXPECT_LE(seconds, std::chrono::duration<double>(steady_clock::now() - before).count());
}

TEST_F(EngineTest, ReportsTheLoadWithoutAStep) {
  backend_.CloseGate();
  ASSERT_OK(engine_.Submit(Request(1, 4, 50)));
  ASSERT_TRUE(backend_.AwaitStepsStarted(2));
  ASSERT_OK(engine_.Submit(Request(2, 4, 50)));
  EXPECT_GT(AwaitLoad(1, 1).last.load.cache_usage, 0);
  for (RequestId id : {1, 2, 99}) engine_.Cancel(id);
  EXPECT_EQ(AwaitLoad(0, 0).last.load.cache_usage, 0);

  backend_.OpenGate();
  const Told told = Await([](Told& so_far) { return so_far.steps.size() == 2; });
  EXPECT_TRUE(told.outputs.empty());
  EXPECT_EQ(told.last.counts.dropped_rows, 2);
}

TEST_F(EngineTest, TakesCommandsFromItsSink) {
  on_update_ = [&](const RequestUpdate& update) {
    if (update.id == 1 && told_.outputs[1].tokens.size() == 2) engine_.Pause(1);
  };
  ASSERT_OK(engine_.Submit(Request(1, 4, 5)));
  ASSERT_OK(engine_.Submit(Request(2, 4, 20)));
  EXPECT_EQ(AwaitFinish(2).outputs[1].tokens.size(), 2);
  engine_.Resume(1);
  EXPECT_TRUE(AwaitFinish(1).outputs[1] == backend_.Expected(Request(1, 4, 5)));
}

TEST_F(EngineTest, StartsTheNextStepBeforeItsMaskIsMadeOnAnotherThread) {
  std::promise<void> made;
  std::atomic<std::thread::id> maker;
  on_update_ = [&](const RequestUpdate&) { EXPECT_NE(std::this_thread::get_id(), maker); };
  backend_.CloseGate();
  ASSERT_OK(engine_.Submit(Constrained(1, 9, [&](int accepted) {
    maker = std::this_thread::get_id();
    if (accepted == 1) made.set_value();
    return absl::OkStatus();
  })));
  ASSERT_TRUE(backend_.AwaitStepsStarted(2));
  backend_.LetThrough(1);
  made.get_future().wait();
  ASSERT_TRUE(backend_.AwaitStepsStarted(3));
  EXPECT_EQ(Await([](Told& told) { return !told.steps.empty(); }).last.counts.late_masks, 0);
  backend_.OpenGate();
  EXPECT_TRUE(AwaitFinish(1).outputs[1] == backend_.Expected(Constrained(1, 9)));
}

TEST_F(EngineTest, ASlowMaskHoldsBackOnlyItsOwnRequest) {
  std::promise<void> stuck, freed;
  ASSERT_OK(engine_.Submit(Constrained(1, 9, [&, free = freed.get_future().share()](int accepted) {
    if (accepted == 3) stuck.set_value(), free.wait();
    return absl::OkStatus();
  })));
  stuck.get_future().wait();
  ASSERT_OK(engine_.Submit(Request(2, 4, 50)));
  ASSERT_OK(engine_.Submit(Constrained(3, 50)));
  AwaitFinish(2);
  Told told = AwaitFinish(3);
  EXPECT_EQ(told.outputs[1].tokens.size(), 3);
  EXPECT_GT(told.last.counts.late_masks, 0);
  EXPECT_TRUE(told.outputs[3] == backend_.Expected(Constrained(3, 50)));
  freed.set_value();
  EXPECT_TRUE(AwaitFinish(1).outputs[1] == backend_.Expected(Constrained(1, 9)));
}

TEST_F(EngineTest, AFailedMaskEndsOnlyItsOwnRequest) {
  ASSERT_OK(engine_.Submit(Constrained(
      1, 9, [](int accepted) { return accepted == 2 ? Invalid("dead end") : absl::OkStatus(); })));
  ASSERT_OK(engine_.Submit(Constrained(2, 9)));
  AwaitFinish(1);
  Told told = AwaitFinish(2);
  EXPECT_EQ(told.outputs[1].finish, FinishReason::kAborted);
  EXPECT_EQ(told.outputs[1].tokens.size(), 2);
  EXPECT_EQ(told.last_updates[1].failure, Invalid("dead end"));
  EXPECT_TRUE(told.outputs[2] == backend_.Expected(Constrained(2, 9)));
  EXPECT_EQ(told.last.load.cache_usage, 0);
}

TEST_F(EngineTest, LogitsThatAreNotFiniteEndOnlyTheirRequestAndLeaveNothingCached) {
  TokenRequest spoiled = Request(1, 100, 9);
  spoiled.prefix_keys = MakePrefixKeys(spoiled.prompt, "", backend_.capacity().page_tokens);
  backend_.SpoilLogitsAt(102);
  ASSERT_OK(engine_.Submit(spoiled));
  ASSERT_OK(engine_.Submit(Request(2, 4, 20)));
  AwaitFinish(1);
  Told told = AwaitFinish(2);
  EXPECT_EQ(told.outputs[1].tokens.size(), 2);
  EXPECT_TRUE(absl::IsInternal(told.last_updates[1].failure));
  EXPECT_TRUE(told.outputs[2] == backend_.Expected(Request(2, 4, 20)));
  EXPECT_EQ(told.last.counts.non_finite_requests, 1);

  spoiled.id = 3;
  spoiled.max_tokens = 1;
  ASSERT_OK(engine_.Submit(spoiled));
  EXPECT_EQ(AwaitFinish(3).last_updates[3].cached_tokens, 0);
}

TEST_F(EngineTest, BannedTokensGiveWayOnlyWhereAConstraintAllowsNothingElse) {
  TokenRequest some = Constrained(1, 30), all = Constrained(2, 30);
  for (TokenId token = 0; token < 256; ++token) {
    if (token % 2 == 1) some.banned_tokens.push_back(token);
    if (token < 128) some.banned_first_tokens.push_back(token);
    all.banned_tokens.push_back(token);
  }
  ASSERT_OK(engine_.Submit(some));
  ASSERT_OK(engine_.Submit(all));
  AwaitFinish(1);
  Told told = AwaitFinish(2);
  const std::vector<TokenId> ids = told.outputs[1].token_ids();
  EXPECT_THAT(ids, testing::Each(testing::Truly([](TokenId id) { return id % 2 == 0; })));
  EXPECT_GE(ids.at(0), 128);
  EXPECT_LT(std::ranges::min(ids), 128);
  EXPECT_TRUE(told.outputs[2] == backend_.Expected(Constrained(2, 30)));
}

TEST_F(EngineTest, StopsWhileAStepAwaitsItsMask) {
  std::promise<void> freed;
  backend_.SetStepTime(absl::Milliseconds(20));
  ASSERT_OK(engine_.Submit(Constrained(1, 9, [free = freed.get_future().share()](int) {
    free.wait();
    return absl::OkStatus();
  })));
  EXPECT_TRUE(backend_.AwaitStepsStarted(1));
  engine_.Stop();
  freed.set_value();
  EXPECT_EQ(told_.outputs[1].finish, FinishReason::kAborted);
  EXPECT_OK(told_.last.failure);
}

TEST_F(EngineTest, RefusesWhatWouldKeepAConstrainedAnswerFromEnding) {
  TokenRequest request = Constrained(1, 9);
  request.min_tokens = 1;
  EXPECT_THAT(engine_.Submit(request), FailsWith("min_tokens cannot"));
  request.min_tokens = 0;
  request.ignore_eos = true;
  EXPECT_THAT(engine_.Submit(request), FailsWith("ignore_eos cannot"));
}

TEST_F(EngineTest, AFailedStepEndsEveryRequest) {
  backend_.CloseGate();
  for (int id = 0; id < 20; ++id) ASSERT_OK(engine_.Submit(Request(id, 4, 50)));
  ASSERT_TRUE(backend_.AwaitStepsStarted(2));
  backend_.Fail(absl::InternalError("illegal address"));
  Told told = AwaitFinish(0);
  EXPECT_THAT(told.last.failure, FailsWith("illegal address"));
  for (int id = 0; id < 20; ++id) EXPECT_EQ(told.outputs[id].finish, FinishReason::kAborted);
  EXPECT_EQ(told.last.load.running + told.last.load.waiting, 0);
  const absl::Status refusal = engine_.Submit(Request(20, 4, 1));
  EXPECT_TRUE(absl::IsUnavailable(refusal));
  EXPECT_THAT(refusal, FailsWith("illegal address"));
}

TEST_F(EngineTest, AStepThatCannotStartIsAFailure) {
  backend_.Fail(absl::InternalError("no device"));
  ASSERT_OK(engine_.Submit(Request(1, 4, 50)));
  EXPECT_THAT(AwaitFinish(1).last.failure, FailsWith("no device"));
}

TEST_F(EngineTest, StopWaitsForItsStepsAndAbortsTheRest) {
  backend_.SetStepTime(absl::Milliseconds(20));
  on_update_ = [&](const RequestUpdate&) { engine_.Pause(1); };  // So that it cannot finish.
  ASSERT_OK(engine_.Submit(Request(1, 4, 50)));
  ASSERT_TRUE(backend_.AwaitStepsStarted(1));
  engine_.Stop();
  EXPECT_EQ(told_.outputs[1].tokens.size(), backend_.steps_started());
  EXPECT_EQ(told_.outputs[1].finish, FinishReason::kAborted);
  EXPECT_OK(told_.last.failure);
  EXPECT_TRUE(absl::IsUnavailable(engine_.Submit(Request(2, 4, 1))));
}

TEST_F(EngineTest, EndsEachAcceptedRequestOnceWhileThreadsRaceAStop) {
  backend_.SetStepTime(absl::Microseconds(50));
  const auto request = [](RequestId id) { return Request(id, 1 + id % 90, id % 7); };
  std::atomic<RequestId> next = 0;
  std::vector<std::vector<RequestId>> accepted(4);
  std::vector<std::thread> callers;
  for (auto& mine : accepted) {
    callers.emplace_back([&] {
      for (RequestId id = next++; id < 400 && engine_.Submit(request(id)).ok(); id = next++) {
        engine_.Pause(id);
        engine_.Resume(id);
        if (id % 5 == 0) {
          engine_.Cancel(id);
        } else {
          mine.push_back(id);
          if (id % 2 == 0) AwaitFinish(id);
        }
      }
    });
  }
  AwaitFinish(201);
  engine_.Stop();
  for (std::thread& caller : callers) caller.join();
  for (const auto& mine : accepted) {
    for (RequestId id : mine) {
      const Completion &got = told_.outputs[id], expected = backend_.Expected(request(id));
      EXPECT_TRUE(got.finish == FinishReason::kAborted ? got.IsPrefixOf(expected)
                                                       : got == expected);
    }
  }
}

}  // namespace
}  // namespace nibble::test
