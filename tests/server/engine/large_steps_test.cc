// Steps that are larger while no request is generating.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/server/engine/fake_constraint.h"
#include "tests/server/engine/rig.h"

namespace nibble::test {
namespace {

using testing::ElementsAre;

// A mixture with 3 billion active weights on a GPU.
const Capacity kMixture{.pages = 8192,
                        .page_tokens = 64,
                        .slots = 256,
                        .max_context = 262144,
                        .max_batch_tokens = 16384,
                        .attended_position_cost = 3e-5,
                        .token_operations = 5e9};

Rig Paced(const Capacity& capacity) {
  return Rig(capacity, /*prefix_cache=*/true, /*vocabulary_size=*/256, /*paced_step_tokens=*/4096);
}

std::vector<std::string> Steps(Rig& rig, int count) {
  std::vector<std::string> steps(count);
  for (std::string& step : steps) step = rig.Step();
  return steps;
}

TEST(LargeSteps, DoNotShrinkDeepInAPrompt) {
  Rig rig = Paced(kMixture);
  rig.Add(Request(1, 65536, 1));
  EXPECT_THAT(Steps(rig, 4), ElementsAre("0+16384", "16384+16384", "32768+16384", "49152+16384"));
  rig.Drain();
}

TEST(LargeSteps, AreEven) {
  Rig rig = Paced(kMixture);
  rig.Add(Request(1, 17000, 1));
  EXPECT_THAT(Steps(rig, 2), ElementsAre("0+8704", "8704+8296"));
  rig.Drain();
}

TEST(LargeSteps, HaveABoundOnTheirWorkThatIsNoLessThanAPacedSteps) {
  for (const auto& [operations, rows] : {std::pair{50e9, "0+7936"}, {500e9, "0+6144"}}) {
    Capacity capacity = kMixture;
    capacity.attended_position_cost = 0;
    capacity.token_operations = operations;
    Rig rig = Paced(capacity);
    rig.Add(Request(1, 7936 * 24, 1));
    EXPECT_EQ(rig.Step(), rows);
  }
}

TEST(LargeSteps, GoOnBehindRequestsWhoseLastTokenIsInFlight) {
  Rig rig = Paced(kMixture);
  for (RequestId id = 1; id <= 16; ++id) rig.Add(Request(id, 2048, 1));
  for (int step = 0; step < 2; ++step) {
    rig.Start();
    EXPECT_EQ(rig.plan().rows.size(), 8);
  }
  rig.Drain();
}

TEST(LargeSteps, GiveWayToTheUsualStepsWhileARequestGenerates) {
  Capacity usual = kMixture;
  usual.max_batch_tokens = 4096;
  Rig rig = Paced(kMixture), reference(usual);
  for (Rig* each : {&rig, &reference}) {
    each->Add(Request(1, 10, 13));
    each->Step();
    each->Add(Request(2, 80000, 1));
  }
  EXPECT_EQ(Steps(rig, 12), Steps(reference, 12));
  rig.Step();
  EXPECT_GT(rig.plan().rows.at(0).tokens.size(), 8192);
}

TEST(LargeSteps, WaitForARequestThatSitsOutForItsMask) {
  Rig rig = Paced(kMixture);
  TokenRequest request = Request(1, 10, 5);
  request.constraint = std::make_shared<FakeConstraint>(256);
  rig.Add(request);
  rig.Start();
  ASSERT_TRUE(rig.MakeMask());
  rig.Finish();
  EXPECT_EQ(rig.Step(), "10+1");  // Its mask is late.
  rig.Add(Request(2, 20000, 1));
  EXPECT_EQ(rig.Step(), "0+4096");
  rig.Drain();
}

TEST(LargeSteps, TakeOnlyAvailablePagesOfAWindow) {
  Capacity capacity = kMixture;
  capacity.groups = {{.window = 1024}};
  capacity.pages = capacity.PagesOfSequence(capacity.max_context);
  constexpr int kPacedPages = (1024 + 64 + 2 * 4096) / 64;
  Rig rig = Paced(capacity);

  // Beside a request that generates, a prompt holds only what paced steps need.
  rig.Add(Request(1, 10, 2));
  rig.Step();
  rig.Add(Request(2, 60000, 1));
  EXPECT_EQ(rig.Start(), "10+1 0+4095");
  EXPECT_DOUBLE_EQ(rig.load().cache_usage * capacity.pages, 1 + kPacedPages);
  rig.Finish();
  EXPECT_EQ(rig.Start(), "4095+14080");
  EXPECT_EQ(rig.Start(), "18175+14080");
  rig.Drain();
  EXPECT_EQ(rig.counts().preemptions, 0);
}

}  // namespace
}  // namespace nibble::test
