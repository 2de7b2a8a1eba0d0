// The log-probabilities of given tokens, and of the likeliest ones.
#include <gmock/gmock.h>

#include <cmath>

#include "kernels/reference/sampling.h"
#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"
#include "tests/kernels/support/random.h"

namespace nibble::test {
namespace {

class ScoreTest : public DeviceTest {
 protected:
  // Scores the same logits in a row for each count of top tokens, and in one that is skipped.
  void Check(const std::vector<float>& row) {
    const int size = std::ssize(row);
    const std::vector<int32_t> counts = {0, -1, 1, std::min(size, 5),
                                         std::min(size, kMaxTopLogprobs)};
    const std::vector<int32_t> targets = {size - 1, 0, 0, size / 2, size / 3};
    std::vector<float> values;
    for (size_t i = 0; i < counts.size(); ++i) {
      // Each row is rotated, so that no two have the same answer.
      std::ranges::rotate_copy(row, row.begin() + i % size, std::back_inserter(values));
    }
    const Buffer<float> logits(device(), values, Alignment::kElement);
    const Buffer<int32_t> tokens(device(), targets), top_counts(device(), counts);
    const Buffer<PositionScores> scores(device(), counts.size());
    Must(device().Execute(Must(ScoreSpec::Create({static_cast<int>(counts.size()), size})),
                          {logits, tokens, top_counts, scores}));

    const std::vector<PositionScores> results = scores.Read();
    for (size_t i = 0; i < counts.size(); ++i) {
      SCOPED_TRACE(absl::StrCat("row ", i, " over ", size, " tokens"));
      if (counts[i] < 0) {
        EXPECT_TRUE(IsPoison(results[i]));
        continue;
      }
      const auto own = std::span(values).subspan(i * size, size);
      const reference::Values logprobs = reference::LogSoftmax(own);
      const std::vector<int> top = reference::TopTokens(own, counts[i]);
      std::vector<float> got = {results[i].logprob};
      reference::Values wanted = {logprobs[targets[i]]};
      for (int rank = 0; rank < counts[i]; ++rank) {
        EXPECT_EQ(results[i].top[rank].token, top[rank]) << "rank " << rank;
        got.push_back(results[i].top[rank].logprob);
        wanted.push_back(logprobs[top[rank]]);
      }
      EXPECT_TRUE(Matches(got, wanted, got.size()));
    }
  }

  Random random_;
};

TEST_P(ScoreTest, OddSizes) {
  for (const int size : {1, 2, 19, 20, 21, 1023, 1025, 9001}) Check(random_.Floats(size, 4));
}

TEST_P(ScoreTest, SeveralBlocks) { Check(random_.Floats(17000, 3)); }

TEST_P(ScoreTest, TiesGoToTheLowerId) {
  Check(std::vector<float>(3000, -7));
  std::vector<float> logits = random_.Floats(3000, 2);
  for (float& logit : logits) logit = std::round(logit);
  Check(logits);
}

TEST_P(ScoreTest, ExtremeLogitsGiveFiniteScores) {
  Check(random_.Floats(100, 1000));
  Check({-500, -501, -502});
  Check({1, -3e38f, 3, 3e38f, 2});
}

TEST_P(ScoreTest, ALogitThatIsNotFiniteGivesNan) {
  for (const float fault : {NAN, INFINITY, -INFINITY}) {
    const Buffer<float> logits(device(), std::vector<float>{1, fault, 2, 1, 2, fault, 0, 0, 0});
    const Buffer<int32_t> tokens(device(), std::vector<int32_t>{0, kNonFiniteLogits, 1}),
        top_counts(device(), std::vector<int32_t>{0, 3, 0});
    const Buffer<PositionScores> scores(device(), 3);
    Must(device().Execute(Must(ScoreSpec::Create({3, 3})), {logits, tokens, top_counts, scores}));
    const std::vector<PositionScores> results = scores.Read();
    EXPECT_TRUE(std::isnan(results[0].logprob) && std::isnan(results[1].logprob)) << fault;
    EXPECT_NEAR(results[2].logprob, -std::log(3.0), 1e-5);
  }
}

TEST_P(ScoreTest, LargeVocabulary) { Check(random_.Floats(151936, 3)); }

NIBBLE_TEST_ON_EVERY_DEVICE(ScoreTest);

}  // namespace
}  // namespace nibble::test
