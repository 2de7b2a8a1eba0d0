// What the scheduler plans while there is room for everyone.
#include <algorithm>

#include "tests/server/engine/rig.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

const Capacity kSmall{
    .pages = 64, .page_tokens = 4, .slots = 4, .max_context = 100, .max_batch_tokens = 16};
// About what a large GPU reports for a model of 8 billion weights.
const Capacity kGpu{.pages = 8192,
                    .page_tokens = 16,
                    .slots = 256,
                    .max_context = 131072,
                    .max_batch_tokens = 4096,
                    .attended_position_cost = 5e-5,
                    .scored_position_cost = 0.1};

int Tokens(const StepPlan& plan) {
  int tokens = 0;
  for (const StepRow& row : plan.rows) tokens += row.tokens.size();
  return tokens;
}

TokenRequest WithPrompt(TokenRequest request, std::vector<TokenId> prompt) {
  request.prompt = std::move(prompt);
  return request;
}

TEST(Batching, MixesChunksIntoDecodeSteps) {
  Rig rig(kSmall);
  rig.Add(Request(1, 3, 10));
  EXPECT_EQ(rig.Step(), "0+3");
  rig.Add(Request(2, 35, 10, /*priority=*/-1));
  EXPECT_EQ(rig.Step(), "3+1 0+15");
  EXPECT_EQ(rig.Step(), "4+1 15+15");
  EXPECT_FALSE(rig.plan().rows[1].sample);
  EXPECT_EQ(rig.Step(), "5+1 30+5");
  EXPECT_EQ(rig.Step(), "35+1 6+1");
  rig.Drain();
  EXPECT_EQ(rig.counts().prompt_tokens, 38);
  EXPECT_EQ(rig.counts().generated_tokens, 20);
}

TEST(Batching, FillsStepsAndFinishesABurstInOrder) {
  for (const int length : {512, 2048, 3000}) {
    Rig rig(kGpu);
    for (int id = 0; id < 32; ++id) rig.Add(Request(id, length, 40));
    const auto is_partial = [](const StepRow& row) { return !row.sample; };
    while (!rig.Step().empty() && rig.outputs.size() < 32) {
      EXPECT_EQ(Tokens(rig.plan()), 4096);
      EXPECT_LE(std::ranges::count_if(rig.plan().rows, is_partial), 1);
    }
    rig.Drain();
    EXPECT_TRUE(std::ranges::is_sorted(rig.finish_order));
  }
}

TEST(Batching, RunsALoneScoredPromptInOneStep) {
  Rig rig(kGpu);
  TokenRequest request = Request(1, 2048, 1);
  request.prompt_logprobs = true;
  rig.Add(request);
  EXPECT_EQ(rig.Step(), "0+2048");
}

TEST(Batching, CutsChunksToWholeTilesAsAttentionGrows) {
  Rig rig(kGpu);
  rig.Add(Request(1, 102'000, 1));
  EXPECT_EQ(rig.Step(), "0+4096");
  int tokens = 4096;
  while (rig.plan().rows[0].position < 99'000) {
    ASSERT_NE(rig.Step(), "");
    EXPECT_LE(Tokens(rig.plan()), tokens);
    tokens = Tokens(rig.plan());
    EXPECT_EQ(tokens % 128, 0);
  }
  EXPECT_EQ(tokens, 1024);  // Each costs 6, of 1.5 x 4,096.
}

TEST(Batching, PacesALongPromptOnlyBesideRequestsThatGenerate) {
  Capacity capacity = kGpu;
  capacity.token_operations = 14e9;
  Rig rig(capacity);
  rig.Add(Request(1, 10'000, 1));
  rig.Add(Request(2, 10, 3));
  EXPECT_EQ(rig.Step(), "0+10 0+4086");
  EXPECT_EQ(rig.Step(),
            "10+1 4086+1791");  // 32e12 operations are 2,286 tokens, less their attention.
  rig.Drain();
  rig.Add(Request(3, 10, 3));
  rig.Step();
  rig.Add(Request(4, 4000, 1));
  EXPECT_EQ(rig.Step(), "10+1 0+4000");
  rig.Drain();
}

TEST(Batching, CountsScoringAndAdvancesAtAnyCost) {
  for (const auto& [cost, rows] : {std::pair{2, "0+8"}, {1000, "0+1"}}) {
    Capacity capacity = kSmall;
    capacity.scored_position_cost = cost;
    Rig rig(capacity);
    TokenRequest request = Request(1, 16, 0);
    request.prompt_logprobs = true;
    rig.Add(request);
    EXPECT_EQ(rig.Step(), rows);
    rig.Drain();
    EXPECT_EQ(rig.outputs[1].prompt_scores.size(), 15);
  }
}

TEST(Batching, GivesShortPromptsUpToHalfOfALongOnesStep) {
  Rig rig(kSmall);
  rig.Add(Request(1, 60, 1));
  rig.Add(Request(2, 60, 1));
  rig.Add(Request(3, 5, 1));
  rig.Add(Request(4, 5, 1));
  rig.Add(Request(5, 2, 1, /*priority=*/1));
  EXPECT_EQ(rig.Step(), "0+5 0+11");
  EXPECT_EQ(rig.Step(), "0+5 11+11");
  EXPECT_EQ(rig.Step(), "22+16");
  rig.Drain();
  EXPECT_THAT(rig.finish_order, ElementsAre(3, 4, 1, 2, 5));
}

TEST(Batching, ShortPromptsLeaveRoomForThoseTheyPass) {
  Capacity few_pages = kSmall, few_slots = kSmall;
  few_pages.pages = 31;
  few_slots.slots = 2;
  for (const Capacity& capacity : {few_pages, few_slots}) {
    Rig rig(capacity);
    rig.Add(Request(1, 60, 1));
    rig.Add(Request(2, 60, 1));
    rig.Add(Request(3, 5, 1));
    EXPECT_EQ(rig.Step(), "0+16");
    rig.Drain();
  }
}

TEST(Batching, PutsABetterPriorityAheadOfABegunPrompt) {
  Rig rig(kSmall);
  rig.Add(Request(1, 60, 1));
  rig.Step();
  rig.Add(Request(2, 14, 1, /*priority=*/-1));
  EXPECT_EQ(rig.Step(), "0+14 16+2");
  rig.Drain();
}

TEST(Overlap, NamesAnUnseenTokenByItsSlot) {
  Rig rig(kSmall);
  rig.Add(Request(1, 3, 5));
  rig.Start();
  EXPECT_EQ(rig.Start(), "3+1");
  EXPECT_THAT(rig.plan().rows[0].tokens, ElementsAre(kLastSampled));
  rig.Drain();
}

TEST(Overlap, DropsARowPlannedPastAnUnseenEnd) {
  Rig rig(kSmall);
  rig.backend.Script({7, 8});
  TokenRequest request = Request(1, 3, 5);
  request.eos_tokens = {6, 7};
  rig.Add(request);
  rig.Drain();
  EXPECT_THAT(rig.outputs[1].token_ids(), ElementsAre(7));
  EXPECT_EQ(rig.outputs[1].finish, FinishReason::kEos);
  EXPECT_EQ(rig.counts().dropped_rows, 1);
  EXPECT_EQ(rig.counts().generated_tokens, 1);
}

TEST(Overlap, ReusesPagesAndSlotsAtOnce) {
  Rig rig({.pages = 2, .page_tokens = 4, .slots = 1, .max_context = 8, .max_batch_tokens = 8});
  rig.Add(Request(1, 7, 1));
  rig.Add(Request(2, 6, 2));
  rig.Start();
  rig.Cancel(1);
  EXPECT_EQ(rig.load().cache_usage, 0);
  EXPECT_EQ(rig.Start(), "0+6");
  rig.Drain();
}

TEST(Ending, PlansNothingPastMaxTokensOrTheContext) {
  struct Case {
    int prompt, max_tokens, generated, computed;
  };
  constexpr int kAll = std::numeric_limits<int>::max();
  for (const Case c : {Case{5, 0, 0, 5},
                       {5, 1, 1, 5},
                       {5, 4, 4, 8},
                       {97, kAll, 3, 99},
                       {99, 9, 1, 99},
                       {100, 9, 0, 100}}) {
    Rig rig(kSmall);
    rig.Add(Request(1, c.prompt, c.max_tokens));
    rig.Drain();
    EXPECT_EQ(rig.outputs[1].tokens.size(), c.generated);
    EXPECT_EQ(rig.outputs[1].finish, FinishReason::kLength);
    EXPECT_EQ(rig.backend.tokens_computed(), c.computed);
  }
}

TEST(Ending, HonoursMinTokensStopTokensAndIgnoreEos) {
  Rig rig(kSmall);
  rig.backend.Script({10, 20, 10, 20});
  TokenRequest request = Request(1, 3, 4);
  request.eos_tokens = {10};
  request.stop_tokens = {20};
  request.ignore_eos = true;
  rig.Add(request);
  request.id = 2;
  request.ignore_eos = false;
  request.min_tokens = 2;
  rig.Add(request);
  request.id = 3;
  request.min_tokens = std::numeric_limits<int>::max();
  rig.Add(request);
  rig.Drain();
  EXPECT_THAT(rig.outputs[1].token_ids(), ElementsAre(10, 20));
  EXPECT_EQ(rig.outputs[1].finish, FinishReason::kStopToken);
  EXPECT_THAT(rig.outputs[2].token_ids(), ElementsAre(11, 21, 10));
  EXPECT_EQ(rig.outputs[2].finish, FinishReason::kEos);
  EXPECT_THAT(rig.outputs[3].token_ids(), ElementsAre(11, 21, 11, 21));
  EXPECT_EQ(rig.outputs[3].finish, FinishReason::kLength);
}

TEST(Slots, GetNoStateThatHasNoEffect) {
  Rig rig(kSmall);
  TokenRequest request = Request(1, 3, 4);
  request.eos_tokens = {10};
  rig.Add(request);
  rig.Step();
  ASSERT_EQ(rig.plan().resets.size(), 1);
  EXPECT_THAT(rig.plan().resets[0].stop_tokens, IsEmpty());
  EXPECT_THAT(rig.plan().resets[0].prompt, IsEmpty());
}

TEST(PrefixCache, HitsWholePagesAndLeavesATokenToCompute) {
  for (const auto& [length, cached] : {std::pair{4, 0}, {5, 4}, {12, 8}, {13, 12}, {30, 12}}) {
    Rig rig(kSmall);
    rig.Add(Request(1, 14, 1));
    rig.Drain();
    rig.Add(WithPrompt(Request(2, 0, 3), Prompt(length, 1)));
    rig.Drain();
    EXPECT_EQ(rig.cached_tokens[2], cached);
    EXPECT_EQ(rig.counts().cached_tokens, cached);
  }
}

TEST(PrefixCache, HoldsGeneratedTokensForTheNextTurn) {
  Rig rig(kSmall);
  rig.Add(Request(1, 3, 13));
  rig.Drain();
  std::vector<TokenId> next_turn = Prompt(3, 1);
  for (TokenId token : rig.outputs[1].token_ids()) next_turn.push_back(token);
  next_turn.push_back(0);
  rig.Add(WithPrompt(Request(2, 0, 3), next_turn));
  rig.Drain();
  EXPECT_EQ(rig.cached_tokens[2], 12);  // The 16th token was sampled, but never computed.
}

TEST(PrefixCache, SharesOnlyCommittedPages) {
  Rig rig(kSmall);
  rig.Add(Request(1, 9, 20));
  rig.Start();
  rig.Add(WithPrompt(Request(2, 0, 20), Prompt(9, 1)));
  EXPECT_EQ(rig.Start(), "9+1 0+9");
  rig.Finish();
  rig.Add(WithPrompt(Request(3, 0, 20), Prompt(9, 1)));
  EXPECT_EQ(rig.Start(), "10+1 9+1 8+1");
  EXPECT_EQ(rig.load().cache_usage, 7.0 / 64);
  rig.Drain();
}

TEST(PrefixCache, MissesForAnotherSaltForPromptScoresAndWhenOff) {
  const auto cached = [](bool enabled, const std::string& salt, bool prompt_logprobs) {
    Rig rig(kSmall, enabled);
    TokenRequest request = Request(1, 9, 2);
    rig.Add(request, "a");
    rig.Drain();
    request.id = 2;
    request.prompt_logprobs = prompt_logprobs;
    rig.Add(request, salt);
    rig.Drain();
    return rig.cached_tokens[2];
  };
  EXPECT_EQ(cached(true, "a", false), 8);
  EXPECT_EQ(cached(true, "b", false), 0);
  EXPECT_EQ(cached(true, "a", true), 0);
  EXPECT_EQ(cached(false, "a", false), 0);
}

}  // namespace
}  // namespace nibble::test
