// Cache groups: what a sequence holds past a window, and how it resumes there.
#include <algorithm>
#include <cmath>

#include "server/scheduler/step_budget.h"
#include "tests/server/engine/rig.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using testing::ElementsAre;
using testing::SizeIs;

constexpr CacheGroup kFull, kWindow{.window = 8};

// A sequence holds at most 2 + 5 pages of kWindow: 7 tokens, and 3 and two chunks more.
Capacity With(std::vector<CacheGroup> groups, int pages) {
  return {.pages = pages,
          .page_tokens = 4,
          .slots = 4,
          .max_context = 1000,
          .max_batch_tokens = 8,
          .groups = std::move(groups)};
}

int HeldPages(const Rig& rig) {
  return std::lround(rig.load().cache_usage * rig.backend.capacity().pages);
}

// A request whose prompt is the first `shared` tokens of request 1's, and then others.
TokenRequest Branch(RequestId id, int shared, int own) {
  TokenRequest request = Request(id, own, 2);
  const std::vector<TokenId> start = Prompt(shared, 1);
  request.prompt.insert(request.prompt.begin(), start.begin(), start.end());
  return request;
}

TEST(Capacity, AWindowStopsTakingPages) {
  EXPECT_EQ(With({kFull}, 7).LongestSequence(), 28);
  EXPECT_EQ(With({kWindow}, 6).LongestSequence(), 24);
  EXPECT_EQ(With({kWindow}, 7).LongestSequence(), 1000);
  EXPECT_EQ(With({kWindow}, 7).CacheTokens(), 28);

  const Capacity mixed = With({kWindow, kWindow, kFull}, 60);
  EXPECT_EQ(mixed.LongestSequence(), (60 - 2 * 7) * 4);
  EXPECT_EQ(mixed.CacheTokens(), 60 / 3 * 4);
  EXPECT_OK(CheckRequest(Request(1, 184, 0), mixed, 256));
  EXPECT_THAT(CheckRequest(Request(1, 185, 0), mixed, 256), FailsWith("KV cache holds 184"));
}

TEST(Capacity, LongerPagesAreFewer) {
  const Capacity capacity = With({{.page_scale = 2}, {.page_scale = 3}}, 10);
  EXPECT_EQ(capacity.ResumeTokens(), 24);
  EXPECT_EQ(capacity.PagesOfTokens(25), 4 + 3);
  EXPECT_EQ(capacity.CacheTokens(), 48);
}

TEST(Windows, ALongSequenceHoldsAWindowAndTwoChunks) {
  for (const int pages : {7, 300}) {
    Rig rig(With({kWindow}, pages));
    rig.Add(Request(1, 500, 400));
    int most_in_prompt = 0, most_later = 0;
    for (rig.Start(); rig.outstanding() > 0; rig.Finish()) {
      rig.Start();
      int& most = rig.outputs[1].tokens.empty() ? most_in_prompt : most_later;
      most = std::max(most, HeldPages(rig));
    }
    EXPECT_EQ(most_in_prompt, 7);
    EXPECT_EQ(most_later, 4);
    EXPECT_THAT(rig.outputs[1].tokens, SizeIs(400));
    EXPECT_EQ(rig.counts().preemptions, 0);
    rig.Drain();
  }
}

TEST(Windows, ARowHasOnlyThePagesThatItSees) {
  Rig rig(With({kWindow, {.page_scale = 2}}, 40));
  rig.Add(Request(1, 42, 2));
  for (int chunk = 0; chunk < 6; ++chunk) rig.Step();
  EXPECT_EQ(rig.Step(), "42+1");
  EXPECT_THAT(rig.plan().rows[0].page_tables, ElementsAre(SizeIs(3), SizeIs(6)));
  rig.Drain();
}

TEST(Windows, AdmissionCountsAWindowAndTwoChunks) {
  for (const int pages : {7 + 25 + 2, 7 + 25 + 1}) {
    Rig rig(With({kWindow, kFull}, pages));
    rig.Add(Request(1, 100, 1));
    rig.Add(Request(2, 3, 1));
    EXPECT_EQ(rig.Step(), pages == 34 ? "0+3 0+5" : "0+8");
    rig.Drain();
    EXPECT_EQ(rig.counts().preemptions, 0);
  }
}

TEST(Windows, PagesEnterThePrefixCacheBeforeTheyAreReleased) {
  for (const auto& groups : {std::vector{kWindow}, {kWindow, kFull}, {kFull, kWindow, kWindow}}) {
    Rig rig(With(groups, 100));
    rig.Add(Request(1, 90, 1));
    rig.Drain();
    rig.Add(Branch(2, 43, 5));
    EXPECT_EQ(rig.Start(), "40+8");
    EXPECT_EQ(HeldPages(rig), 4 * groups.size() + (groups.size() > 1 ? 8 : 0));
    rig.Drain();
    EXPECT_EQ(rig.cached_tokens[2], 40);
  }
}

TEST(Windows, AHitEndsWhereThePagesOfAllGroupsDo) {
  Rig rig(With({{.window = 8, .page_scale = 2}, {.page_scale = 3}}, 100));
  rig.Add(Request(1, 90, 1));
  rig.Drain();
  rig.Add(Branch(2, 71, 1));
  rig.Drain();
  EXPECT_EQ(rig.cached_tokens[2], 48);
}

// The cache is so small that the window's early pages were used again.
TEST(Windows, AHitNeedsItsWindowAndNothingBeforeIt) {
  for (const auto& [shared, cached] : {std::pair{100, 100}, {96, 96}, {40, 0}}) {
    Rig rig(With({kFull, kWindow}, 26 + 7));
    rig.Add(Request(1, 100, 1));
    rig.Drain();
    rig.Add(Branch(2, shared, 1));
    rig.Drain();
    EXPECT_EQ(rig.cached_tokens[2], cached);
  }
}

TEST(Windows, AHitFallsBackToTheLastWindowThatIsWhole) {
  // Request 2 pauses at position 16, and so keeps the window of that position in the cache.
  Rig rig(With({kFull, kWindow}, 26 + 7 + 6));
  rig.Add(Branch(2, 16, 0));
  rig.Step();
  rig.Step();
  rig.Pause(2);
  rig.Add(Request(1, 100, 1));
  while (!rig.Step().empty()) continue;
  rig.Add(Branch(3, 40, 1));
  rig.Resume(2);
  rig.Drain();
  EXPECT_EQ(rig.cached_tokens[3], 16);
}

TEST(Windows, AVictimResumesFromItsWindowOrRecomputes) {
  for (const bool prefix_cache : {true, false}) {
    Capacity capacity = With({kWindow, {.page_scale = 2}}, 30);
    capacity.slots = 1;
    Rig rig(capacity, prefix_cache);
    rig.Add(Request(1, 30, 40, /*priority=*/1));
    while (rig.outputs[1].tokens.size() < 25) rig.Step();
    rig.Add(Request(2, 3, 1));
    EXPECT_EQ(rig.Step(), "0+3");
    EXPECT_EQ(rig.Step(), prefix_cache ? "48+7" : "0+8");
    rig.Drain();
    EXPECT_EQ(rig.counts().preemptions, 1);
  }
}

TEST(Windows, AttentionCostsNoMorePastTheWindow) {
  Capacity capacity = With({{.window = 10, .attention_share = 0.75}, {.attention_share = 0.25}}, 1);
  capacity.max_batch_tokens = 100;
  capacity.attended_position_cost = 0.01;
  // n tokens cost n * (1 + 0.01 * (0.75 * 10 + 0.25 * (1000 + (n + 1) / 2))), of 150.
  EXPECT_EQ(StepBudget(capacity, 0).Cut({.position = 1000, .tokens = 100}).tokens, 41);
  capacity.groups = {{.window = 10}};
  EXPECT_TRUE(StepBudget(capacity, 0).Covers({.position = 100'000, .tokens = 100}));
}

TEST(FakeBackend, ReadsEachGroupThroughItsOwnWindow) {
  const TokenRequest request = Request(1, 9, 1);
  const auto is_right_with = [&](std::vector<std::vector<int32_t>> tables) {
    FakeBackend backend(With({{.window = 3}, kFull}, 6));
    const StepRow head{.tokens = Prompt(8, 1), .page_tables = {{0, 1}, {2, 3}}};
    const StepRow last{.position = 8,
                       .tokens = {request.prompt.back()},
                       .page_tables = std::move(tables),
                       .sample = true,
                       .score_sample = true};
    EXPECT_OK(backend.Forward({{SlotReset{}}, {head}}));
    EXPECT_OK(backend.Forward({.rows = {last}}));
    EXPECT_OK(backend.Wait(absl::InfiniteFuture()));
    const StepResult result = backend.Wait(absl::InfiniteFuture()).value().value();
    return backend.Expected(request) ==
           Completion{.tokens = result.rows[0].sampled, .finish = FinishReason::kLength};
  };
  EXPECT_TRUE(is_right_with({{1, 4}, {2, 3, 0}}));  // Page 0 has left the window.
  EXPECT_FALSE(is_right_with({{0, 4}, {2, 3, 5}}));
  EXPECT_FALSE(is_right_with({{1, 4}, {0, 3, 5}}));
}

}  // namespace
}  // namespace nibble::test
