#include "tests/kernels/support/adapters.h"

#include "kernels/reference/adapters.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

class AdaptersTest : public DeviceTest {
 protected:
  // Also that the bits do not depend on how tokens are grouped.
  void CheckLowRank(int tokens, int rows, int columns, const std::vector<int>& ranks) {
    SCOPED_TRACE(absl::StrCat(tokens, " tokens, ", rows, " x ", columns, ", rank ", ranks[0]));
    std::vector<RandomLowRank> made;
    std::vector<LowRank> on_device;
    for (const int rank : ranks) {
      on_device.push_back(made.emplace_back(device(), rank, rows, columns, random_).OnDevice());
    }
    const std::vector<int32_t> adapters = RandomAdapters(tokens, std::ssize(ranks), random_);
    const std::vector<Bf16> input = random_.Bf16s(tokens * columns),
                            before = random_.Bf16s(tokens * rows);
    reference::Values wanted;
    for (int token = 0; token < tokens; ++token) {
      const LowRank factors =
          adapters[token] == kNoAdapter ? LowRank{} : made[adapters[token]].OnHost();
      std::ranges::copy(
          reference::LowRankRow(factors, std::span(input).subspan(token * columns, columns),
                                std::span(before).subspan(token * rows, rows)),
          std::back_inserter(wanted));
    }

    const auto run = [&](int group_tokens) {
      const Buffer<AdapterGroup> groups(device(), GroupsOf(adapters, group_tokens));
      const auto spec = Must(LowRankSpec::Create({tokens, static_cast<int>(groups.span().size()),
                                                  static_cast<int>(ranks.size()), rows, columns,
                                                  std::ranges::max(ranks)}));
      const Buffer<Bf16> x(device(), input), y(device(), before);
      const Buffer<LowRank> factors(device(), on_device);
      const Buffer<float> workspace(device(), spec->workspace_floats());
      Must(device().Execute(spec, {x, groups, factors, workspace, y}));
      workspace.Read();
      return y.Read();
    };
    const std::vector<Bf16> y = run(AdapterGroup::kMaxTokens);
    EXPECT_TRUE(Matches(y, wanted, rows));
    EXPECT_TRUE(SameBits(run(1), y, rows));
  }

  Random random_;
};

TEST_P(AdaptersTest, LowRankTokenCounts) {
  for (const int tokens : {1, 2, 9, 33, 70, 150}) CheckLowRank(tokens, 72, 136, {16});
}

TEST_P(AdaptersTest, LowRankRaggedRows) {
  for (const int rows : {1, 3, 12, 515}) CheckLowRank(19, rows, 64, {16, 32});
}

TEST_P(AdaptersTest, LowRankMixesRanks) { CheckLowRank(50, 40, 80, {32, 0, 128, 16, 48}); }

TEST_P(AdaptersTest, LowRankSizes) {
  for (const auto& [rows, columns] : {std::pair{8, 8}, {520, 1024}, {1032, 1032}, {16, 18944}}) {
    CheckLowRank(5, rows, columns, {16, 32});
  }
}

TEST_P(AdaptersTest, LowRankRefusesWhatDoesNotFit) {
  EXPECT_THAT(LowRankSpec::Create({1, 1, 1, 8, 8, 8}).status(), FailsWith("max_rank"));
  EXPECT_THAT(LowRankSpec::Create({1, 1, 1, 8, 8, 144}).status(), FailsWith("max_rank"));
  EXPECT_THAT(LowRankSpec::Create({1, 1, 1, 8, 12, 16}).status(), FailsWith("multiple of 8"));
  const auto spec = Must(LowRankSpec::Create({1, 1, 1, 8, 8, 16}));
  const Buffer<Bf16> x(device(), 8), odd(device(), 8, Alignment::kElement);
  const Buffer<AdapterGroup> groups(device(), 1);
  const Buffer<LowRank> factors(device(), 1);
  const Buffer<float> workspace(device(), 15);
  EXPECT_THAT(device().Execute(spec, {x, groups, factors, workspace, x}), FailsWith("'workspace'"));
  EXPECT_THAT(device().Execute(spec, {odd, groups, factors, workspace, x}), FailsWith("16 bytes"));
}

TEST_P(AdaptersTest, TakeRows) {
  const Buffer<int32_t> adapters(device(), std::vector{1, kNoAdapter, 0}),
      sources(device(), std::vector{2, 1, 0});
  const Buffer<float> x(device(), std::vector<float>{1, 2, 3, 4, 5, 6});
  const auto take = [&](bool has_sources) {
    const Buffer<float> y(device(), std::vector<float>(6));
    Must(device().Execute(
        Must(TakeRowsSpec::Create({3, 3, 4, 1, has_sources})),
        {x.bytes(), adapters, sources.span().first(has_sources ? 3 : 0), y.bytes()}));
    return y.Read();
  };
  EXPECT_EQ(take(false), (std::vector<float>{1, 2, 0, 0, 0, 0}));
  EXPECT_EQ(take(true), (std::vector<float>{0, 0, 0, 0, 5, 6}));
}

NIBBLE_TEST_ON_EVERY_DEVICE(AdaptersTest);

}  // namespace
}  // namespace nibble::test
