// Which rows get drafts, and what becomes of them. The rig checks every output.
#include <algorithm>
#include <future>

#include "server/engine/engine.h"
#include "tests/server/engine/fake_constraint.h"
#include "tests/server/engine/rig.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using testing::ElementsAre;
using testing::SizeIs;

// Three drafts in every step that can have them.
Capacity Drafting(int pages = 64) {
  return {.pages = pages,
          .page_tokens = 4,
          .slots = 4,
          .max_context = 256,
          .max_batch_tokens = 32,
          .draft_counts = {3},
          .drafts_are_fixed = true,
          .draft_positions = 12};
}

// Allows the tokens from 1 to 199, and calls `hook` before each mask.
class Lenient final : public Constraint {
 public:
  static constexpr TokenId kEos = 99;

  explicit Lenient(FakeConstraint::Hook hook = {}) : hook_(std::move(hook)) {}
  std::unique_ptr<Matcher> NewMatcher() const override { return std::make_unique<Counter>(hook_); }

 private:
  struct Counter final : Matcher {
    explicit Counter(const FakeConstraint::Hook& given) : hook(given) {}
    absl::StatusOr<TokenMask> NextMask() override {
      if (hook) RETURN_IF_ERROR(hook(accepted));
      TokenMask mask(MaskWords(256));
      for (int token = 1; token < 200; ++token) mask[token / 32] |= 1u << token % 32;
      return mask;
    }
    absl::Status Accept(int32_t token) override {
      EXPECT_TRUE(token >= 1 && token < 200 && token != kEos) << token;
      ++accepted;
      return absl::OkStatus();
    }
    std::unique_ptr<Matcher> Clone() const override { return std::make_unique<Counter>(*this); }

    const FakeConstraint::Hook& hook;
    int accepted = 0;
  };

  const FakeConstraint::Hook hook_;
};

TokenRequest Constrained(int max_tokens, FakeConstraint::Hook hook = {}) {
  TokenRequest request = Request(1, 4, max_tokens);
  request.eos_tokens = {Lenient::kEos};
  request.constraint = std::make_shared<Lenient>(std::move(hook));
  return request;
}

TEST(Drafts, ArePlannedAheadWithSlackAndStopAtTheLimit) {
  Rig rig(Drafting());
  rig.Add(Request(1, 5, 11));
  EXPECT_EQ(rig.Start(), "0+5");
  EXPECT_EQ(rig.Start(), "5+1d3");
  rig.Finish();
  EXPECT_EQ(rig.Start(), "6~3+1d3");
  rig.Finish();
  EXPECT_EQ(rig.Start(), "10~3+1d1");
  rig.Finish();
  EXPECT_EQ(rig.Start(), "");
  rig.Finish();
  EXPECT_THAT(rig.finish_order, ElementsAre(1));
  EXPECT_EQ(rig.counts().drafted_rows, 3);
  EXPECT_EQ(rig.counts().draft_tokens, 7);
  EXPECT_EQ(rig.counts().generated_tokens, 11);
}

TEST(Drafts, AreLeftOutBesideAPromptAndBeyondTheStepsPositions) {
  Rig rig(Drafting());
  rig.Add(Request(1, 5, 50));
  rig.Step();
  EXPECT_EQ(rig.Start(), "5+1d3");
  rig.Add(Request(2, 6, 50));
  rig.Add(Request(3, 7, 50));
  EXPECT_EQ(rig.Start(), "6~3+1 0+6 0+7");
  rig.Finish();
  rig.Finish();
  EXPECT_EQ(rig.Step(), "10+1d3 6+1d3 7+1d3");
  rig.Add(Request(4, 1, 50));
  rig.Step();
  EXPECT_EQ(rig.Step(), "15+1 11+1 12+1 1+1");
  rig.Drain();
}

TEST(Drafts, AfterTheEndOfTheTextCountNowhere) {
  Rig rig(Drafting());
  rig.backend.Script({10, 11, 12, 13, 14});
  TokenRequest request = Request(1, 5, 50);
  request.stop_tokens = {12};
  rig.Add(request);
  rig.Drain();
  EXPECT_THAT(rig.outputs[1].token_ids(), ElementsAre(10, 11, 12));
  EXPECT_EQ(rig.counts().generated_tokens, 3);
}

TEST(Drafts, TakeOnlyAvailablePagesAndGiveBackThoseOfRejectedOnes) {
  Rig rig(Drafting(/*pages=*/3));
  rig.backend.SetDrafter({.percent_right = 0});
  rig.Add(Request(1, 2, 8));
  rig.Add(Request(2, 3, 8));
  rig.Step();
  EXPECT_EQ(rig.Start(), "2+1d3 3+1");
  // The second needs the page that the first's drafts hold, and waits for it.
  EXPECT_EQ(rig.Start(), "");
  rig.Finish();
  EXPECT_EQ(rig.Step(), "3+1 4+1d3");
  EXPECT_EQ(rig.counts().preemptions, 0);
  rig.Drain();
}

TEST(Drafts, FillThePrefixCacheAndLeaveEverySnapshotInItsPlace) {
  const auto run = [](bool drafts) {
    Capacity capacity = Drafting(/*pages=*/200);
    capacity.state_pages = 1;
    if (!drafts) capacity.draft_counts.clear();
    Rig rig(capacity);
    rig.backend.SetDrafter({.percent_right = 80});
    rig.Add(Request(1, 5, 100));
    rig.Drain();
    EXPECT_EQ(rig.runs.size() > 10, drafts);
    const int64_t snapshots = rig.counts().snapshots;
    TokenRequest next = Request(1, 5, 1);
    next.id = 2;
    for (const TokenId token : rig.outputs[1].token_ids()) next.prompt.push_back(token);
    rig.Add(next);
    rig.Drain();
    return std::pair(snapshots, rig.cached_tokens[2]);
  };
  EXPECT_EQ(run(true), std::pair(int64_t{6}, 96));
  EXPECT_EQ(run(false), run(true));
}

TEST(Drafts, LetAnswersRunUpToLogitsThatAreNotFinite) {
  FakeBackend backend(Drafting());
  backend.SpoilLogitsAt(7);
  std::promise<absl::Status> failure;
  size_t tokens = 0;
  Engine engine(backend, {}, [&](const EngineReport& report) {
    for (const RequestUpdate& update : report.updates) {
      tokens += update.tokens.size();
      if (update.finish) failure.set_value(update.failure);
    }
  });
  ASSERT_OK(engine.Submit(Request(1, 4, 50)));
  EXPECT_THAT(failure.get_future().get(), FailsWith("not finite"));
  EXPECT_EQ(tokens, 3);
}

class MaskedDraftsTest : public testing::Test {
 protected:
  // Runs a step with its first mask and those of its drafts, and returns the tokens that it gave.
  int Step(bool draft_masks = true) {
    const size_t before = rig_.outputs[1].tokens.size();
    rig_.Start();
    rig_.MakeMask();
    if (draft_masks) rig_.MakeDraftMasks();
    rig_.Finish();
    return rig_.outputs[1].tokens.size() - before;
  }

  Rig rig_{[] {
    Capacity capacity = Drafting();
    capacity.state_pages = 1;
    return capacity;
  }()};
};

TEST_F(MaskedDraftsTest, AreVerifiedAsFarAsTheConstraintAllowsAndNotPastAnEos) {
  rig_.backend.Script({1, 2, 3, 4, 5, 6, 250, 7, Lenient::kEos, 8, 9});
  rig_.Add(Constrained(50));
  EXPECT_EQ(Step(), 1);
  EXPECT_EQ(Step(), 4);
  EXPECT_EQ(Step(), 2);
  EXPECT_EQ(Step(), 2);
  EXPECT_EQ(rig_.outputs[1].finish, FinishReason::kEos);
}

TEST_F(MaskedDraftsTest, WhoseMasksAreLateCostOnlyThemselves) {
  rig_.backend.Script(std::vector<TokenId>(20, 5));
  rig_.Add(Constrained(20));
  Step();
  EXPECT_EQ(Step(/*draft_masks=*/false), 1);
  EXPECT_EQ(Step(), 4);
  EXPECT_EQ(rig_.counts().late_masks, 0);
  rig_.Drain();
}

TEST_F(MaskedDraftsTest, WithoutTheirFirstMaskLeaveTheStateAsItWas) {
  rig_.Add(Constrained(20));
  Step();
  EXPECT_EQ(rig_.Start(), "4+1d3");
  rig_.Sample();
  rig_.MakeMask();
  EXPECT_EQ(rig_.Start(), "");
  rig_.Finish();
  EXPECT_EQ(rig_.Start(), "4+1d3");
  EXPECT_FALSE(rig_.plan().rows[0].state.repeats);
  EXPECT_EQ(rig_.counts().late_masks, 1);
  rig_.Drain();
}

TEST(DraftMaskTask, HandsOverTheMasksSoFarAndThenMakesNoMore) {
  std::shared_ptr<DraftMaskTask> drafts;
  int calls = 0;
  RowMask taken;
  const auto hook = [&](int accepted) {
    ++calls;
    if (accepted == 2) taken = drafts->Take();
    return absl::OkStatus();
  };
  MaskTask task(Constrained(9, hook), /*may_draft=*/true);
  task.Run();
  drafts = task.ForDrafts({5, 6, 7, 8});
  drafts->Run();
  EXPECT_THAT(taken, SizeIs(2 * MaskWords(256)));
  EXPECT_EQ(calls, 3);
}

TEST(DraftMaskTask, StopsAtAnErrorOrABannedToken) {
  TokenRequest request = Constrained(
      9, [](int accepted) { return accepted == 3 ? Invalid("too deep") : absl::OkStatus(); });
  request.banned_tokens = {7};
  for (const auto& [tokens, masks] :
       {std::pair{std::vector<TokenId>{5, 5, 5, 5}, 3}, {{5, 7, 5}, 2}, {{-1}, 1}, {{256}, 1}}) {
    MaskTask task(request, /*may_draft=*/true);
    task.Run();
    const auto drafts = task.ForDrafts(tokens);
    drafts->Run();
    EXPECT_THAT(drafts->Take(), SizeIs(masks * MaskWords(256)));
  }
}

// With no time in a step it is a CPU, whose drafts arrive when it has nothing left to do.
TEST(Engine, VerifiesAConstrainedRequestsDraftsOnEitherKindOfDevice) {
  for (const absl::Duration step_time : {absl::ZeroDuration(), absl::Milliseconds(2)}) {
    FakeBackend backend(Drafting());
    backend.SetStepTime(step_time);
    backend.Script(std::vector<TokenId>(200, 5));
    Completion output;
    std::promise<void> finished;
    int longest_run = 0, widest_step = 0;
    Engine engine(backend, {}, [&](const EngineReport& report) {
      if (report.step) widest_step = std::max(widest_step, report.step->tokens);
      for (const RequestUpdate& update : report.updates) {
        output.Append(update);
        longest_run = std::max<int>(longest_run, update.tokens.size());
        if (update.finish) finished.set_value();
      }
    });
    TokenRequest request = Constrained(200);
    request.prompt.resize(2);
    ASSERT_OK(engine.Submit(request));
    finished.get_future().wait();
    engine.Stop();
    EXPECT_TRUE(output == backend.Expected(request));
    EXPECT_EQ(longest_run, 4);
    EXPECT_EQ(widest_step, 4);
  }
}

TEST(Drafts, AreNotChosenForALoneRequestWhoseSeedMustRepeatItsAnswer) {
  for (const int requests : {1, 2}) {
    Capacity capacity = Drafting();
    capacity.drafts_are_fixed = false;
    Rig rig(capacity);
    rig.draft_seconds = 0.1;
    rig.backend.SetDrafter({.percent_right = 90, .guesses = true});
    for (int id = 1; id <= requests; ++id) {
      TokenRequest request = Request(id, 4, 100);
      request.repeats_alone = true;
      rig.Add(std::move(request));
    }
    rig.Drain();
    EXPECT_EQ(rig.counts().drafted_rows > 0, requests == 2);
  }
}

TEST(Drafts, AreChosenByTheTimesThatCommitIsTold) {
  for (const bool are_cheap : {true, false}) {
    Capacity capacity = Drafting();
    capacity.drafts_are_fixed = false;
    Rig rig(capacity);
    rig.draft_seconds = are_cheap ? 0.1 : 2;
    rig.backend.SetDrafter({.percent_right = 90, .guesses = true});
    rig.Add(Request(1, 4, 200));
    rig.Drain();
    EXPECT_TRUE(are_cheap ? rig.counts().drafted_rows > 40 : rig.counts().drafted_rows <= 4)
        << rig.counts().drafted_rows;
  }
}

}  // namespace
}  // namespace nibble::test
