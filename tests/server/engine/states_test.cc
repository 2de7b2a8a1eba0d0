// Recurrent states: what they take of the cache, and where sequences resume from snapshots.
#include <algorithm>

#include "tests/server/engine/fake_constraint.h"
#include "tests/server/engine/rig.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using testing::ElementsAre;
using testing::SizeIs;
using Tokens = std::vector<TokenId>;

constexpr int kStatePages = 38;

// Qwen3.5 27B on a GPU.
Capacity With(int pages, bool deterministic = false) {
  return {.pages = pages,
          .page_tokens = 64,
          .slots = 4,
          .max_context = 32768,
          .max_batch_tokens = 4096,
          .deterministic = deterministic,
          .state_pages = kStatePages,
          .state_chunk = 16};
}

Tokens operator+(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Runs a request to its end, and returns how much of its prompt was computed.
int Computed(Rig& rig, RequestId id, const Tokens& prompt, int max_tokens = 2) {
  rig.Add({.id = id, .prompt = prompt, .max_tokens = max_tokens, .logprobs = true});
  rig.Drain();
  return std::ssize(prompt) - rig.cached_tokens[id];
}

TEST(Capacity, ASequenceNeedsItsState) {
  const Capacity capacity = With(kStatePages + 512);
  EXPECT_EQ(capacity.PagesOfTokens(65), kStatePages + 2);
  EXPECT_EQ(capacity.CacheTokens(), 32768);
  EXPECT_EQ(With(kStatePages + 511).LongestSequence(), 32768 - 64);
}

TEST(States, AdmissionCountsOne) {
  for (const int spare : {0, -1}) {
    Rig rig(With(2 * (kStatePages + 1) + spare));
    rig.Add(Request(1, 10, 2));
    rig.Add(Request(2, 20, 2));
    EXPECT_EQ(rig.Step(), spare == 0 ? "0+10 0+20" : "0+10");
    rig.Drain();
  }
}

TEST(States, LogitsThatAreNotFiniteLeaveNoSnapshot) {
  FakeBackend backend(With(200));
  Scheduler scheduler(backend.capacity(), /*prefix_cache=*/true);
  backend.SpoilLogitsAt(1000);
  for (const RequestId id : {1, 2}) {
    const Tokens prompt = Prompt(1000, 1);
    scheduler.Add({.id = id, .prompt = prompt, .prefix_keys = MakePrefixKeys(prompt, "", 64)});
    ASSERT_OK(backend.Forward(*scheduler.Plan(SteadyTime())));
    const auto updates = scheduler.Commit(**backend.Wait(absl::InfiniteFuture()));
    EXPECT_EQ(updates.at(0).finish, FinishReason::kAborted);
    EXPECT_EQ(scheduler.counts().snapshots,
              id);  // A snapshot that the pool has is not taken again.
    ASSERT_OK(scheduler.Audit());
  }
}

TEST(States, ALateMaskRepeatsAPositionWithoutAdvancing) {
  Rig rig(With(200, /*deterministic=*/true));
  TokenRequest request = Request(1, 10, 3);
  request.constraint = std::make_shared<FakeConstraint>(256);
  rig.Add(request);
  EXPECT_EQ(rig.Step(), "0+10");
  ASSERT_TRUE(rig.MakeMask());
  EXPECT_EQ(rig.Step(), "9+1");
  EXPECT_TRUE(rig.plan().rows[0].state.repeats);
  rig.Drain();
}

TEST(States, ADeterministicPromptIsCutAtWholeChunksAndIsNotStarved) {
  Capacity capacity = With(400, /*deterministic=*/true);
  capacity.max_batch_tokens = 17;
  Rig rig(capacity);
  rig.Add(Request(1, 1, 4));
  rig.Add(Request(2, 1, 3));
  rig.Add(Request(3, 40, 1));
  rig.Add(Request(4, 1, 9));
  std::vector<std::string> steps(7);
  std::ranges::generate(steps, [&] { return rig.Step(); });
  EXPECT_THAT(steps, ElementsAre("0+1 0+1", "1+1 1+1", "2+1 2+1", "3+1 0+16", "0+1 16+16",
                                 "1+1 32+8", "2+1"));
  rig.Drain();
}

// The template opens each answer with <think>, and drops that and the reasoning in later turns.
TEST(Snapshots, ANextTurnComputesTheAnswerTheMessageAndAtMost512More) {
  const Tokens opening = Prompt(3, 100), think = Prompt(2, 101);
  for (const bool deterministic : {false, true}) {
    for (const int length : {1, 30, 63, 200, 700, 5000}) {
      SCOPED_TRACE(absl::StrCat("messages of ", length, ", deterministic ", deterministic));
      // From the fourth turn on, the longest have room for only two snapshots or so.
      Rig rig(With(length == 5000 ? 520 : 300, deterministic));
      Tokens history, answer;
      for (int turn = 1; turn <= (length == 5000 ? 5 : 12); ++turn) {
        history = history + answer + Prompt(length, turn) + opening;
        EXPECT_LE(Computed(rig, turn, history + think, turn % 3 == 0 ? 1500 : 40),
                  std::ssize(answer) + length + 512);
        const Tokens output = rig.outputs[turn].token_ids();
        answer.assign(output.end() - 20, output.end());
      }
    }
  }
}

// Rounds of tool calls keep their reasoning, until the user's next message drops all of it.
TEST(Snapshots, ToolRoundsResumeAndSoDoesTheTurnAfterThem) {
  Rig rig(With(1000));
  const Tokens question = Prompt(3000, 1), think = Prompt(2, 101);
  Tokens prompt = question + think;
  Computed(rig, 1, prompt, 300);
  for (int round = 2; round <= 5; ++round) {
    prompt = prompt + rig.outputs[round - 1].token_ids() + Prompt(600, round) + think;
    EXPECT_LE(Computed(rig, round, prompt, 300), 300 + 600 + 512);
  }
  EXPECT_LE(Computed(rig, 6, question + Prompt(2500, 6)), 2500 + 512);
}

// The cache has room for four states, and each loop leaves seven snapshots or more.
TEST(Snapshots, AToolLoopKeepsItsFirstInASmallCache) {
  const Tokens think = Prompt(2, 101);
  for (const int answer : {1, 150, 1200}) {
    for (const bool same_last_token : {true, false}) {
      SCOPED_TRACE(absl::StrCat("answers of ", answer, ", same last token ", same_last_token));
      Rig rig(With(4 * kStatePages + 100 + 6 * answer / 64));
      Tokens history;
      RequestId id = 0;
      for (const int message : {2000, 40, 600, 40}) {
        history = history + Prompt(message, ++id);
        Tokens prompt = history + think;
        EXPECT_LE(Computed(rig, id, prompt, answer), message + 512);
        for (int round = 0; round < 6; ++round) {
          if (!same_last_token) prompt.back() = think[0];
          prompt = prompt + rig.outputs[id].token_ids() + Prompt(350, id + 1) + think;
          EXPECT_LE(Computed(rig, ++id, prompt, answer), answer + 350 + 512);
        }
      }
    }
  }
}

TEST(Snapshots, ShortPromptsDoNotFlushALongConversation) {
  Rig rig(With(kStatePages + 12'000 / 64));
  Computed(rig, 1, Prompt(3000, 1));
  for (RequestId id = 2; id < 10; ++id) Computed(rig, id, Prompt(300, id));
  EXPECT_EQ(Computed(rig, 10, Prompt(3000, 1) + Prompt(50, 10)), 3050 - 2944);
}

TEST(Snapshots, AShortPromptsStaysOnceItIsHit) {
  Rig rig(With(4 * kStatePages));
  Computed(rig, 1, Prompt(300, 1));
  EXPECT_EQ(Computed(rig, 2, Prompt(300, 1)), 300 - 256);
  for (RequestId id = 3; id < 7; ++id) Computed(rig, id, Prompt(300, id));
  EXPECT_EQ(Computed(rig, 7, Prompt(300, 1)), 300 - 256);
}

TEST(Snapshots, TheBoundHoldsForShortConversationsInACacheFullOfOldEntries) {
  for (const int length : {300, 510, 511, 600, 1000}) {
    SCOPED_TRACE(length);
    Rig rig(With(600));
    RequestId id = 0;
    while (++id < 12) Computed(rig, id, Prompt(3000, id));
    Tokens history = Prompt(length, 100);
    Computed(rig, id, history + Prompt(2, 101));
    for (int turn = 0; turn < 4; ++turn) {
      ++id;
      Computed(rig, id, Prompt(700, id));
      history = history + Prompt(100, ++id);
      EXPECT_LE(Computed(rig, id, history + Prompt(2, 101)), 100 + 512);
    }
  }
}

TEST(Snapshots, TheSamePromptResumesNearItsEndAndSharesOneSnapshot) {
  Rig rig(With(1000));
  for (const RequestId id : {1, 2, 3})
    rig.Add({.id = id, .prompt = Prompt(1000, 1), .max_tokens = 2});
  rig.Drain();
  EXPECT_EQ(Computed(rig, 4, Prompt(1000, 1)), 1000 - 960);
  EXPECT_EQ(rig.counts().snapshots, 1);
}

TEST(Snapshots, AShortPromptTakesNone) {
  Rig rig(With(1000));
  Computed(rig, 1, Prompt(250, 1), 500);
  EXPECT_EQ(rig.counts().snapshots, 0);
}

TEST(Snapshots, ASharedStartHitsFromTheThirdRequestOn) {
  Rig rig(With(1000));
  const Tokens system = Prompt(900, 100);
  EXPECT_EQ(Computed(rig, 1, system + Prompt(700, 1)), 1600);
  rig.Add({.id = 2, .prompt = system + Prompt(700, 2), .max_tokens = 1});
  EXPECT_EQ(rig.Step(), "0+1536");
  EXPECT_EQ(rig.plan().rows[0].state.snapshot_tokens, 896);
  EXPECT_EQ(rig.Step(), "1536+64");
  EXPECT_EQ(Computed(rig, 3, system + Prompt(700, 3)), 1600 - 896);
  EXPECT_EQ(Computed(rig, 4, system + Prompt(800, 2)), 1700 - 1536);
}

TEST(Snapshots, AVictimResumesFromItsProgress) {
  for (const int prompt_length : {10, 20'000}) {
    Capacity capacity = With(1000);
    capacity.slots = 1;
    Rig rig(capacity);
    rig.Add(Request(1, prompt_length, 3000, /*priority=*/1));
    for (int step = 0; step < (prompt_length == 10 ? 2500 : 3); ++step) rig.Step();
    rig.Add(Request(2, 3, 1));
    EXPECT_EQ(rig.Step(), "0+3");
    EXPECT_EQ(rig.Step(), prompt_length == 10 ? "2048+462" : "12224+4096");
    rig.Drain();
  }
}

// Runs the requests at once, and returns how many tokens were computed a second time.
int64_t Recomputed(Rig& rig, const std::vector<TokenRequest>& requests) {
  int64_t once = 0;
  for (const TokenRequest& request : requests) {
    once += std::ssize(request.prompt) + request.max_tokens - 1;
    rig.Add(request);
  }
  rig.Drain();
  return rig.computed_tokens - once;
}

// In each case the two requests and their states alone outgrow the cache.
TEST(Snapshots, AVictimOfAFullCacheResumes) {
  struct Case {
    int prompt, output, token_pages, most_recomputed;
  };
  for (const bool deterministic : {false, true}) {
    for (const Case& entry :
         {Case{3000, 2000, 104, 400},      // From its turn's snapshot.
          Case{10, 4000, 80, 600},         // From its progress.
          Case{1100, 6000, 180, 1024}}) {  // From progress, in the turn's place.
      SCOPED_TRACE(absl::StrCat("prompts of ", entry.prompt, ", deterministic ", deterministic));
      Rig rig(With(3 * kStatePages + entry.token_pages, deterministic));
      EXPECT_LE(Recomputed(rig, {Request(1, entry.prompt, entry.output),
                                 Request(2, entry.prompt, entry.output)}),
                entry.most_recomputed);
      EXPECT_EQ(rig.counts().preemptions, 1);
    }
  }
}

TEST(Snapshots, VictimsResumeWhileAQueueKeepsTheCacheFull) {
  int64_t preemptions = 0;
  for (int pages = 500; pages < 640; pages += 14) {
    SCOPED_TRACE(pages);
    Capacity capacity = With(pages);
    capacity.slots = 16;
    Rig rig(capacity);
    std::vector<TokenRequest> requests;
    for (RequestId id = 1; id <= 12; ++id) {
      requests.push_back(Request(id, 5000 + 300 * (id % 5), 300 + 150 * (id % 4)));
    }
    const int64_t recomputed = Recomputed(rig, requests);
    EXPECT_LE(recomputed, rig.counts().preemptions * 1024);
    preemptions += rig.counts().preemptions;
  }
  EXPECT_GE(preemptions, 4);
}

TEST(Snapshots, AVictimWithinItsPromptResumes) {
  Rig rig(With(3 * kStatePages + 1 + 20'000 / 64 + 1));
  EXPECT_LE(Recomputed(rig, {Request(1, 62, 50), Request(2, 20'000, 1)}), 64);
  EXPECT_EQ(rig.counts().preemptions, 1);
}

TEST(Snapshots, TheProtectedOneKeepsOutNoRequestThatPreemptsOrRunsAlone) {
  Rig rig(With(2 * kStatePages + 2 * 32));
  rig.Add(Request(1, 2000, 40));
  rig.Add(Request(2, 2000, 40));
  EXPECT_EQ(rig.Step(), "0+2000");
  rig.Add(Request(3, 10, 40, /*priority=*/1));
  rig.Cancel(2);
  EXPECT_EQ(rig.Step(), "2000+1 0+10");
  rig.Add(Request(4, 2000, 40));
  EXPECT_EQ(rig.Step(), "2001+1");
  EXPECT_EQ(rig.Step(), "2002+1 0+2000");
  rig.Drain();
}

TEST(Snapshots, OthersNeverHoldBackARequestOrPreemptOne) {
  Rig rig(With(2 * kStatePages + 16 + 1));
  rig.Add(Request(1, 1000, 5));
  EXPECT_EQ(rig.Start(), "0+1000");
  EXPECT_THAT(rig.plan().rows[0].state.snapshot, SizeIs(kStatePages));
  rig.Add(Request(2, 10, 5));
  EXPECT_EQ(rig.Start(), "1000+1 0+10");
  rig.Drain();
  EXPECT_EQ(rig.counts().preemptions, 0);
}

TEST(Snapshots, OneBecomesTheStateWhereThereIsNoRoomForBoth) {
  Rig rig(With(2 * kStatePages + 20));
  Computed(rig, 1, Prompt(1000, 1));
  EXPECT_EQ(Computed(rig, 2, Prompt(2000, 1)), 2000 - 960);
}

TEST(Snapshots, OneOutlastsALongAnswerInABusyCache) {
  Rig rig(With(300));
  rig.Add(Request(1, 1000, 900));
  for (RequestId id = 2; rig.live().contains(1); ++id) {
    rig.Add(Request(id, 520, 1));
    for (int step = 0; step < 40; ++step) rig.Step();
  }
  EXPECT_EQ(Computed(rig, 1000, Prompt(998, 1) + Prompt(100, 1000)), 1098 - 960);
}

}  // namespace
}  // namespace nibble::test
