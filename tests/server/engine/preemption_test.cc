// What the scheduler does when pages or slots run out.
#include "tests/server/engine/rig.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using testing::ElementsAre;

Capacity Room(int pages, int slots) {
  return {
      .pages = pages, .page_tokens = 4, .slots = slots, .max_context = 100, .max_batch_tokens = 16};
}

TEST(Admission, GoesByPriorityThenArrival) {
  Rig rig(Room(16, 1));
  rig.Add(Request(9, 3, 2, 1));
  rig.Add(Request(8, 3, 2, 0));
  rig.Add(Request(7, 3, 2, 0));
  rig.Add(Request(6, 3, 2, -1));
  rig.Drain();
  EXPECT_THAT(rig.finish_order, ElementsAre(6, 8, 7, 9));
  EXPECT_EQ(rig.counts().preemptions, 0);
}

TEST(Admission, AHeadThatDoesNotFitHoldsBackTheRest) {
  Rig rig(Room(4, 4));
  rig.Add(Request(1, 5, 3));
  rig.Add(Request(2, 9, 1));
  rig.Add(Request(3, 1, 1));
  EXPECT_EQ(rig.Step(), "0+5");
  EXPECT_EQ(rig.load().running, 1);
  EXPECT_EQ(rig.load().waiting, 2);
  EXPECT_EQ(rig.load().cache_usage, 0.5);
  rig.Cancel(2);
  EXPECT_EQ(rig.Step(), "5+1 0+1");
  rig.Drain();
}

TEST(Admission, ALoneRequestEndsWhereTheCacheDoes) {
  Rig rig(Room(3, 2));
  rig.Add(Request(1, 5, 50));
  rig.Drain();
  EXPECT_EQ(rig.outputs[1].tokens.size(), 7);
  EXPECT_EQ(rig.counts().preemptions, 0);
}

TEST(Preemption, TakesTheWorstPriorityThenTheYoungest) {
  for (const auto& [priority, rows] : {std::pair{0, "4+1 2+1"}, {1, "2+1 1+1"}}) {
    Rig rig(Room(3, 3));
    rig.Add(Request(1, 4, 4, priority));
    rig.Add(Request(2, 2, 4));
    rig.Add(Request(3, 1, 4));
    rig.Step();
    EXPECT_EQ(rig.Step(), rows);
    EXPECT_EQ(rig.counts().preemptions, 1);
    rig.Drain();
  }
}

TEST(Preemption, DeliversTheTokenInFlightAndRebuildsTheSlot) {
  Rig rig(Room(4, 2), /*prefix_cache=*/false);
  TokenRequest victim = Request(2, 6, 5);
  victim.sampling = {.temperature = 1, .repetition_penalty = 2, .seed = 5};
  rig.Add(Request(1, 8, 2));
  rig.Add(victim);
  rig.Add(Request(3, 2, 1));
  EXPECT_EQ(rig.Start(), "0+8 0+6");
  EXPECT_EQ(rig.Start(), "8+1");
  rig.Finish();
  EXPECT_EQ(rig.outputs[2].tokens.size(), 1);
  rig.Finish();
  EXPECT_EQ(rig.Start(), "0+7 0+2");  // The victim is ahead of the queue.
  EXPECT_EQ(rig.plan().resets[0].output, rig.outputs[2].token_ids());
  rig.Drain();
  EXPECT_EQ(rig.counts().preemptions, 1);
  EXPECT_EQ(rig.counts().prompt_tokens, 16);
}

TEST(Preemption, LetsABetterPriorityInAtTheNextStep) {
  for (const Capacity& capacity : {Room(16, 2), Room(5, 3)}) {
    Rig rig(capacity);
    rig.Add(Request(1, 5, 10, 1));
    rig.Add(Request(2, 6, 10, 1));
    rig.Step();
    rig.Add(Request(3, 9, 2, 0));
    EXPECT_EQ(rig.Step(), "5+1");
    EXPECT_EQ(rig.Step(), "6+1 0+9");
    EXPECT_EQ(rig.counts().preemptions, 1);
    rig.Drain();
    EXPECT_THAT(rig.finish_order, ElementsAre(3, 1, 2));
  }
}

TEST(Preemption, SparesVictimsThatCouldNotMakeEnoughRoom) {
  Rig rig(Room(6, 3));
  rig.Add(Request(1, 13, 3, 0));
  rig.Add(Request(2, 1, 3, 1));
  rig.Step();
  rig.Add(Request(3, 20, 1, 0));
  EXPECT_EQ(rig.Step(), "13+1 1+1");
  rig.Drain();
  EXPECT_EQ(rig.counts().preemptions, 0);
}

TEST(Preemption, PrefersASequenceWhoseLastRowIsInFlight) {
  Rig rig(Room(2, 2));
  rig.Add(Request(1, 3, 1));
  rig.Add(Request(2, 4, 3));
  rig.Start();
  EXPECT_EQ(rig.Start(), "4+1");
  rig.Drain();
  EXPECT_EQ(rig.counts().preemptions, 0);
}

TEST(Preemption, ScoresEachPromptPositionOnce) {
  for (const bool prefix_cache : {false, true}) {
    Rig rig(Room(16, 1), prefix_cache);
    TokenRequest scored = Request(1, 40, 2, 1);
    scored.prompt_logprobs = true;
    scored.top_logprobs = 2;
    rig.Add(scored);
    rig.Step();
    rig.Start();
    rig.Add(Request(2, 3, 1, 0));
    EXPECT_EQ(rig.Start(), "0+3");
    rig.Finish();
    rig.Finish();
    EXPECT_EQ(rig.outputs[1].prompt_scores.size(), 32);
    // The pages of the chunk that was in flight were no longer its own, so they are not cached.
    EXPECT_EQ(rig.Step(), prefix_cache ? "16+16" : "0+16");
    EXPECT_TRUE(rig.plan().rows[0].targets.empty());
    rig.Drain();
    EXPECT_EQ(rig.outputs[1].prompt_scores.size(), 39);
    EXPECT_EQ(rig.cached_tokens[1], 0);
  }
}

// The steps that a long answer takes, if a better priority takes its only slot every few steps.
int StepsUnderRepeatedPreemption(const Capacity& capacity, bool prefix_cache, int period) {
  Rig rig(capacity, prefix_cache);
  rig.Add(Request(1, 37, 700, 1));
  int steps = 0;
  for (RequestId next = 2; rig.live().contains(1) && steps < 20'000; ++next) {
    for (int i = 0; i < period && rig.live().contains(1); ++i, ++steps) rig.Step();
    rig.Add(Request(next, 3, 1, 0));
    for (; rig.live().contains(next); ++steps) rig.Step();
  }
  EXPECT_GT(rig.counts().preemptions, 10);
  return steps;
}

TEST(Preemption, DeterministicModeCatchesUpAlmostAsFast) {
  Capacity plain{
      .pages = 400, .page_tokens = 16, .slots = 1, .max_context = 1000, .max_batch_tokens = 256};
  Capacity windowed = plain, recurrent = plain;
  windowed.groups = {{}, {.window = 40}};
  recurrent.state_pages = 3;
  recurrent.state_chunk = 16;
  for (const Capacity& capacity : {plain, windowed, recurrent}) {
    Capacity deterministic = capacity;
    deterministic.deterministic = true;
    for (const auto& [prefix_cache, period] : {std::pair{true, 3}, {true, 20}, {false, 8}}) {
      EXPECT_LE(StepsUnderRepeatedPreemption(deterministic, prefix_cache, period),
                1.5 * StepsUnderRepeatedPreemption(capacity, prefix_cache, period))
          << "prefix cache " << prefix_cache << ", every " << period << " steps";
    }
  }
}

TEST(Pause, StopsOneRequestAndKeepsItsPages) {
  Rig rig(Room(16, 2));
  rig.Add(Request(1, 3, 9));
  rig.Add(Request(2, 5, 9));
  rig.Step();
  rig.Pause(1);
  EXPECT_EQ(rig.Step(), "5+1");
  rig.Pause(2);
  EXPECT_EQ(rig.Step(), "");
  EXPECT_EQ(rig.load().running, 2);
  rig.Resume(1);
  rig.Resume(2);
  EXPECT_EQ(rig.Step(), "3+1 6+1");
  rig.Drain();
}

TEST(Pause, NeverHoldsUpAnother) {
  Rig rig(Room(16, 1));
  rig.Add(Request(1, 3, 9, -1));
  rig.Add(Request(2, 4, 9, -1));
  rig.Step();
  rig.Pause(1);
  rig.Pause(2);
  rig.Add(Request(3, 5, 1));
  EXPECT_EQ(rig.Step(), "0+5");
  rig.Resume(1);
  rig.Resume(2);
  rig.Drain();
  EXPECT_THAT(rig.finish_order, ElementsAre(3, 1, 2));
}

}  // namespace
}  // namespace nibble::test
