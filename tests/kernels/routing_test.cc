// The kernels of a mixture of experts that read no weights.
#include <cmath>

#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"
#include "tests/kernels/support/experts.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using testing::ElementsAre;
using testing::FloatNear;

// Of whole arrays, gtest would print the start, which seldom holds the fault.
testing::AssertionResult SameIndices(const std::vector<int32_t>& got,
                                     const std::vector<int32_t>& wanted) {
  const auto [mine, theirs] = std::ranges::mismatch(got, wanted);
  if (mine == got.end() && theirs == wanted.end()) return testing::AssertionSuccess();
  if (got.size() != wanted.size()) return testing::AssertionFailure() << "the sizes differ";
  return testing::AssertionFailure()
         << "[" << mine - got.begin() << "] is " << *mine << ", wanted " << *theirs;
}

class RouterTest : public DeviceTest {
 protected:
  struct Result {
    std::vector<int32_t> selected;
    std::vector<float> routing;
  };

  Result Route(const RouterParams& params, const std::vector<float>& values,
               const std::vector<float>& factors = {}) {
    const Alignment alignment = params.routes.tokens % 2 ? Alignment::kElement : Alignment::kWide;
    const Buffer<float> scores(device(), values, alignment), scales(device(), factors, alignment);
    const Buffer<int32_t> selected(device(), params.output_elements(), alignment);
    const Buffer<float> routing(device(), params.output_elements(), alignment);
    Must(device().Execute(Must(RouterSpec::Create(params)), {scores, scales, selected, routing}));
    return {selected.Read(), routing.Read()};
  }

  // Under each of the four rules.
  void Check(const Routes& routes, const std::vector<float>& scores) {
    for (const bool renormalize : {true, false}) {
      for (const bool scaled : {false, true}) {
        SCOPED_TRACE(absl::StrCat(routes.tokens, " tokens, top ", routes.top_k, " of ",
                                  routes.experts, renormalize ? ", renormalized" : "",
                                  scaled ? ", scaled" : ""));
        const RouterParams params{routes, renormalize, scaled};
        const std::vector<float> scales = random_.Floats(scaled ? routes.experts : 0);
        const Result got = Route(params, scores, scales);
        const reference::Routing wanted = reference::Router(params, scores, scales);
        EXPECT_TRUE(SameIndices(got.selected, wanted.selected));
        EXPECT_TRUE(Matches(got.routing, wanted.routing, routes.top_k));
      }
    }
  }

  void CheckRandom(const Routes& routes, float deviation = 2) {
    Check(routes, random_.Floats(routes.tokens * routes.experts, deviation));
  }

  // Every score is one of a few values.
  void CheckDrawnFrom(const std::vector<float>& values) {
    for (const Routes& routes :
         {Routes{60, 3, 2}, {41, 8, 8}, {30, 40, 32}, {9, 128, 8}, {4, 1024, 10}}) {
      std::vector<float> scores(routes.tokens * routes.experts);
      for (float& score : scores) score = values[random_.Below(std::ssize(values))];
      Check(routes, scores);
    }
  }

  Random random_;
};

TEST_P(RouterTest, EachRuleByHand) {
  const std::vector<float> scores = {std::log(1.0f), std::log(4.0f), std::log(2.0f),
                                     std::log(3.0f)};
  const auto near = [](float a, float b) {
    return ElementsAre(FloatNear(a, 1e-5f), FloatNear(b, 1e-5f));
  };
  const Routes routes{1, 4, 2};
  EXPECT_THAT(Route({routes}, scores).selected, ElementsAre(1, 3));
  EXPECT_THAT(Route({routes}, scores).routing, near(4.0f / 7, 3.0f / 7));
  EXPECT_THAT(Route({routes, false}, scores).routing, near(0.4f, 0.3f));
  EXPECT_THAT(Route({routes, true, true}, scores, {100, 7, 100, 14}).routing, near(4, 6));
}

TEST_P(RouterTest, ExpertCounts) {
  for (const int experts : {1, 2, 3, 8, 31, 32, 33, 60, 64, 128, 129, 256, 500, 1023, 1024}) {
    for (const int top_k : {1, 2, 8, 10, kMaxTopK}) {
      if (top_k <= experts) CheckRandom({top_k % 3 + 1, experts, top_k});
    }
  }
}

TEST_P(RouterTest, EachWidth) {
  for (const int experts : {100, 200, 600}) CheckRandom({5, experts, 8});
}

TEST_P(RouterTest, TokenCounts) {
  for (const int tokens : {1, 4, 5, 32, 33, 300}) CheckRandom({tokens, 128, 8});
}

TEST_P(RouterTest, LargeTokenCount) { CheckRandom({70'000, 4, 2}); }

TEST_P(RouterTest, EveryExpertIsChosen) {
  for (const int experts : {1, 2, 7, 31, kMaxTopK}) CheckRandom({5, experts, experts});
}

TEST_P(RouterTest, TiesGoToTheLowerExpert) {
  EXPECT_THAT(Route({{1, 5, 3}}, {1, 2, 1, 2, 1}).selected, ElementsAre(1, 3, 0));
  CheckDrawnFrom({-1, 0.5f, 2});
  CheckDrawnFrom({-3});
  CheckDrawnFrom({0.0f, -0.0f});
}

TEST_P(RouterTest, ScoresThatDifferInTheLastBit) {
  CheckDrawnFrom({1, std::nextafter(1.0f, 2.0f), std::nextafter(1.0f, 0.0f)});
  CheckDrawnFrom({-1, std::nextafter(-1.0f, -2.0f), std::nextafter(-1.0f, 0.0f)});
}

// Exponentials overflow or vanish unless the maximum is taken out first.
TEST_P(RouterTest, ScoresFarApart) {
  CheckRandom({20, 64, 8}, 100);
  CheckDrawnFrom({-1000, -1001, -1002});
}

TEST_P(RouterTest, NanAndInfinitySelectDistinctExpertsWithNanWeights) {
  EXPECT_THAT(Route({{1, 4, 3}}, {-5, NAN, 1, -INFINITY}).selected, ElementsAre(1, 3, 2));
  const std::vector<float> values = {NAN, -NAN, INFINITY, -INFINITY, 3e38f, -3e38f, 0, 1};
  for (const Routes& routes : {Routes{60, 3, 2}, {41, 8, 8}, {30, 40, 32}, {4, 1024, 10}}) {
    std::vector<float> scores(routes.tokens * routes.experts);
    for (float& score : scores) score = values[random_.Below(std::ssize(values))];
    for (const bool renormalize : {true, false}) {
      const Result got = Route({routes, renormalize}, scores);
      const reference::Routing wanted = reference::Router({routes, renormalize}, scores, {});
      EXPECT_TRUE(SameIndices(got.selected, wanted.selected));
      for (size_t i = 0; i < got.routing.size(); ++i) {
        ASSERT_EQ(std::isnan(got.routing[i]), std::isnan(wanted.routing[i].value)) << i;
      }
    }
  }
  CheckDrawnFrom({3e38f, -3e38f, 0, 1});
}

TEST_P(RouterTest, ATokenGetsTheSameBitsInAnyBatch) {
  const std::vector<float> scores = random_.Floats(70 * 128);
  for (const bool renormalize : {true, false}) {
    const Result all = Route({{70, 128, 8}, renormalize}, scores);
    const Result last = Route({{1, 128, 8}, renormalize}, {scores.end() - 128, scores.end()});
    EXPECT_EQ(last.routing, std::vector(all.routing.end() - 8, all.routing.end()));
    EXPECT_EQ(Route({{70, 128, 8}, renormalize}, scores).routing, all.routing);
  }
}

NIBBLE_TEST_ON_EVERY_DEVICE(RouterTest);

class RoutesTest : public DeviceTest {
 protected:
  void CheckSort(const Routes& routes, const std::vector<int32_t>& experts) {
    const Alignment alignment = routes.tokens % 2 ? Alignment::kElement : Alignment::kWide;
    const Buffer<int32_t> selected(device(), experts, alignment);
    const Buffer<int32_t> offsets(device(), routes.experts + 1, alignment);
    const Buffer<int32_t> sources(device(), experts.size(), alignment);
    const Buffer<int32_t> places(device(), experts.size(), alignment);
    const reference::SortedRoutes wanted = reference::ExpertSort(routes, experts);
    // The second run shows counters that the first did not reset.
    for (int run = 0; run < 2; ++run) {
      Must(device().Execute(Must(ExpertSortSpec::Create({routes})),
                            {selected, offsets, sources, places}));
      EXPECT_TRUE(SameIndices(offsets.Read(), wanted.offsets)) << "offsets of run " << run;
      EXPECT_TRUE(SameIndices(sources.Read(), wanted.sources)) << "sources of run " << run;
      EXPECT_TRUE(SameIndices(places.Read(), wanted.places)) << "places of run " << run;
    }
  }

  void CheckSort(const Routes& routes) {
    for (const Spread spread : kSpreads) {
      SCOPED_TRACE(Describe(routes, spread));
      CheckSort(routes, MakeSelected(routes, spread, random_));
    }
  }

  std::vector<Bf16> Combine(const ExpertCombineParams& params, const std::vector<float>& values,
                            const std::vector<int32_t>& order, const std::vector<float>& weights,
                            Alignment alignment = Alignment::kWide) {
    const Buffer<float> parts(device(), values, alignment), routing(device(), weights, alignment);
    const Buffer<int32_t> places(device(), order, alignment);
    const Buffer<Bf16> y(device(), params.output_elements(), alignment);
    Must(device().Execute(Must(ExpertCombineSpec::Create(params)), {parts, places, routing, y}));
    return y.Read();
  }

  void CheckCombine(const Routes& routes, int columns, Alignment alignment) {
    const std::vector<float> parts = random_.Floats(routes.assignments() * columns);
    const std::vector<float> routing = random_.Floats(routes.assignments());
    const std::vector<int32_t> places = random_.Permutation(routes.assignments());
    EXPECT_TRUE(Matches(Combine({routes, columns}, parts, places, routing, alignment),
                        reference::ExpertCombine({routes, columns}, parts, places, routing),
                        columns))
        << routes.tokens << " tokens x " << routes.top_k << " x " << columns;
  }

  Random random_;
};

TEST(RoutesReferenceTest, ByHand) {
  EXPECT_THAT(reference::Pattern({{3, 5, 2}, RoutePattern::kBalanced}).selected,
              ElementsAre(0, 1, 2, 3, 4, 0));
  EXPECT_THAT(reference::Pattern({{3, 5, 2}, RoutePattern::kHotSet}).selected,
              ElementsAre(0, 1, 0, 1, 0, 1));
  const reference::SortedRoutes sorted =
      reference::ExpertSort({3, 5, 2}, std::vector{3, 1, 1, 4, 3, 1});
  EXPECT_THAT(sorted.offsets, ElementsAre(0, 0, 3, 3, 5, 6));
  EXPECT_THAT(sorted.sources, ElementsAre(0, 1, 2, 0, 2, 1));
  EXPECT_THAT(sorted.places, ElementsAre(3, 0, 1, 5, 4, 2));
}

TEST_P(RoutesTest, Patterns) {
  for (const Routes& routes :
       {Routes{1, 1, 1}, {3, 5, 2}, {7, 32, 32}, {33, 128, 8}, {300, 1024, 10}, {5000, 7, 3}}) {
    for (const RoutePattern pattern : {RoutePattern::kBalanced, RoutePattern::kHotSet}) {
      SCOPED_TRACE(
          Describe(routes, pattern == RoutePattern::kHotSet ? Spread::kHot : Spread::kBalanced));
      const auto spec = Must(RoutePatternSpec::Create({routes, pattern}));
      const Buffer<int32_t> selected(device(), spec->output_elements(), Alignment::kElement);
      const Buffer<float> routing(device(), spec->output_elements(), Alignment::kElement);
      Must(device().Execute(spec, {selected, routing}));
      const reference::Routing wanted = reference::Pattern(*spec);
      EXPECT_TRUE(SameIndices(selected.Read(), wanted.selected));
      EXPECT_TRUE(Matches(routing.Read(), wanted.routing, routes.top_k));
    }
  }
}

TEST_P(RoutesTest, SortExpertCounts) {
  for (const int experts : {1, 2, 7, 32, 33, 128, 257, 1023, 1024}) {
    for (const int tokens : {1, 50}) CheckSort({tokens, experts, std::min(experts, 3)});
  }
  CheckSort({9, kMaxTopK, kMaxTopK});
}

TEST_P(RoutesTest, SortTokenCounts) {
  for (const int tokens : {2, 31, 32, 33, 128, 129, 300, 1025}) {
    for (const int top_k : {1, 8, 10}) CheckSort({tokens, 60, top_k});
  }
}

TEST_P(RoutesTest, SortWithEmptyExperts) {
  std::vector<int32_t> experts;
  for (int token = 0; token < 100; ++token) experts.insert(experts.end(), {90 + token % 3, 40});
  CheckSort({100, 128, 2}, experts);
}

TEST_P(RoutesTest, SortWhenOneExpertTakesEverything) {
  for (const int expert : {0, 77, 127}) {
    for (const int tokens : {1, 33, 3000}) CheckSort({tokens, 128, 1}, std::vector(tokens, expert));
  }
}

TEST_P(RoutesTest, LargeSort) {
  CheckSort({5000, 128, 8});
  CheckSort({4001, 1024, 10});
  CheckSort({70'000, 8, 1}, std::vector(70'000, 5));  // More than a 16-bit counter holds.
}

TEST_P(RoutesTest, Combine) {
  for (const Routes& routes :
       {Routes{1, 1, 1}, {1, 128, 8}, {3, 4, 3}, {33, 64, 10}, {2, 32, 32}}) {
    for (const int columns : {1, 7, 64, 330, 2816}) {
      CheckCombine(routes, columns, Alignment::kWide);
      CheckCombine(routes, columns, Alignment::kElement);
    }
  }
}

TEST_P(RoutesTest, LargeCombine) { CheckCombine({70'000, 8, 2}, 8, Alignment::kWide); }

// The second pick is lost in the first, and the third takes that away again.
TEST_P(RoutesTest, CombineAddsInSlotOrder) {
  EXPECT_THAT(Combine({{1, 4, 4}, 1}, {5, -0x1p30f, 0x1p30f, 3}, {2, 3, 1, 0}, {1, 1, 1, 1}),
              ElementsAre(ToBf16(5)));
}

NIBBLE_TEST_ON_EVERY_DEVICE(RoutesTest);

}  // namespace
}  // namespace nibble::test
