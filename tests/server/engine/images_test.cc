#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/server/engine/rig.h"

namespace nibble::test {
namespace {

constexpr ImageGrid kGrid = {6, 8};

// An image of kGrid costs the tower as much as 144 tokens, and a step with 63 to spare has a budget
// of 94.5.
Capacity WithTower(bool two_way = false) {
  Capacity capacity = FakeBackend::kDefaultCapacity;
  capacity.images = {.pages = 12,
                     .max_tokens = 48,
                     .stages = 4,
                     .unit_cost = 0.75,
                     .two_way = two_way,
                     .grid_positions = true};
  return capacity;
}

// All prompts begin alike.
TokenRequest WithImages(RequestId id, int length, std::vector<PromptImage> images) {
  TokenRequest request = Request(id, length, 3);
  request.prompt = Prompt(length, 0);
  request.images = std::move(images);
  return request;
}

TEST(Images, AStreamGetsATokenInEveryStepWhileTheTowerWorksInPieces) {
  Rig rig(WithTower());
  rig.Add(Request(1, 4, 100));
  rig.Step();
  rig.Add(WithImages(2, 60, {FakeImage(5, kGrid, 1)}));
  EXPECT_EQ(rig.Step(), "4+1 0+5");
  EXPECT_EQ(rig.Step(), "5+1");
  ASSERT_TRUE(rig.MakePixels());
  EXPECT_EQ(rig.Step(), "6+1 t0-126");
  EXPECT_EQ(rig.Step(), "7+1 t126-192");
  EXPECT_EQ(rig.Step(), "8+1 5+55");
  rig.Drain();
}

TEST(Images, TextOvertakesAPromptWhoseImageIsBeingDecoded) {
  Rig rig(WithTower());
  rig.Add(WithImages(1, 60, {FakeImage(0, kGrid, 1)}));
  rig.Add(Request(2, 9, 1));
  EXPECT_EQ(rig.Step(), "0+9");
  rig.Drain();
}

TEST(Images, AShortPromptOvertakesTheTower) {
  Rig rig(WithTower());
  rig.Add(WithImages(1, 60, {FakeImage(0, kGrid, 1)}));
  EXPECT_EQ(rig.Step(), "");
  ASSERT_TRUE(rig.MakePixels());
  rig.Add(Request(2, 9, 1));
  EXPECT_EQ(rig.Step(), "0+9 t0-116");
  rig.Drain();
}

TEST(Images, ThePrefixCacheTellsThemApartAndEachIsEncodedOnce) {
  Rig rig(WithTower());
  const auto cached = [&](RequestId id, int length, std::vector<PromptImage> images,
                          const char* salt = "") {
    rig.Add(WithImages(id, length, std::move(images)), salt);
    rig.Drain();
    return std::pair<int, int>(rig.cached_tokens[id], rig.counts().encoded_images);
  };
  EXPECT_EQ(cached(1, 70, {FakeImage(20, kGrid, 1)}), std::pair(0, 1));
  // This hit ends inside the first image.
  EXPECT_EQ(cached(2, 140, {FakeImage(20, kGrid, 1), FakeImage(80, kGrid, 2)}), std::pair(64, 2));
  EXPECT_EQ(cached(3, 70, {FakeImage(20, kGrid, 3)}), std::pair(16, 3));
  EXPECT_EQ(cached(4, 70, {}), std::pair(16, 3));
  EXPECT_EQ(cached(5, 70, {FakeImage(3, kGrid, 3)}), std::pair(0, 3));
  EXPECT_EQ(cached(6, 70, {FakeImage(3, kGrid, 3)}, "another caller"), std::pair(0, 4));
}

TEST(Images, NoRowEndsInsideOneThatIsSeenBothWays) {
  Rig rig(WithTower(/*two_way=*/true));
  rig.Add(WithImages(1, 49, {FakeImage(0, kGrid, 1)}));
  rig.Drain();
  rig.Add(WithImages(2, 100, {FakeImage(30, kGrid, 1)}));
  EXPECT_EQ(rig.Step(), "0+30");
  EXPECT_EQ(rig.Step(), "30+64");
  rig.Drain();
}

}  // namespace
}  // namespace nibble::test
