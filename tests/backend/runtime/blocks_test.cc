// The choice of expert kernels, the sizes and costs of a mixture, and which blocks have quirks.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>

#include "backend/checkpoint/folder_checkpoint.h"
#include "backend/cuda/fusable.h"
#include "backend/open/load.h"
#include "backend/runtime/blocks/model.h"
#include "backend/runtime/blocks/plain_blocks.h"
#include "backend/runtime/startup/expert_switch.h"
#include "backend/runtime/startup/start.h"
#include "backend/runtime/startup/weight_sizes.h"
#include "tests/backend/runtime/device_fixture.h"
#include "tests/backend/runtime/queued_device.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using Quantize = MatrixSource::Quantize;

// Each is {tokens, {selected when balanced, and on a hot set}, {grouped likewise}}.
int Choose(const std::vector<ExpertTiming>& timings) { return ChooseGroupedFrom(timings); }

TEST(ExpertSwitch, IsWhereTheGroupedKernelsStartToWin) {
  EXPECT_EQ(Choose({{2, {2, 2}, {5, 5}}, {4, {4, 4}, {5, 5}}, {8, {8, 8}, {6, 6}}}), 8);
  EXPECT_EQ(Choose({{2, {2, 2}, {1, 1}}, {4, {4, 4}, {2, 2}}}), 2);
}

TEST(ExpertSwitch, TakesTheSmallerLossWhereThePatternsDisagree) {
  const ExpertTiming few{2, {1, 1}, {2, 2}}, many{8, {40, 40}, {20, 10}};
  EXPECT_EQ(Choose({few, {4, {10, 10}, {11, 5}}, many}), 4);
  EXPECT_EQ(Choose({few, {4, {10, 10}, {20, 9}}, many}), 8);
  EXPECT_EQ(Choose({few, {4, {10, 10}, {9, 20}}, many}), 8);
}

TEST(ExpertSwitch, PrefersManySmallLossesToOneLargeOne) {
  EXPECT_EQ(Choose({{2, {10, 10}, {13, 13}}, {4, {20, 10}, {10, 13}}, {8, {20, 20}, {26, 26}}}), 4);
}

TEST(ExpertSwitch, IsNotBlindedByALossThatNoChoiceAvoids) {
  EXPECT_EQ(Choose({{2, {1, 1}, {2, 2}}, {4, {3, 3}, {2, 2}}, {8, {1, 9}, {9, 1}}}), 4);
}

TEST(ExpertSwitch, FollowsTheLastCountThatWasTimed) {
  EXPECT_EQ(Choose({}), 2);
  EXPECT_EQ(Choose({{2, {1, 1}, {2, 2}}, {4, {1, 1}, {2, 2}}}), 5);
  EXPECT_EQ(Choose({{kMaxSelectedTokens, {1, 1}, {2, 2}}}), kMaxSelectedTokens + 1);
  EXPECT_EQ(Choose({{100, {1, 1}, {2, 2}}}), kMaxSelectedTokens + 1);
}

class Experts : public OnEachDevice {
 protected:
  const TestModel mixture_ = TestModel::Named("qwen3-moe-bf16");
};
NIBBLE_ON_EACH_DEVICE(Experts);

TEST_P(Experts, ATimedSwitchChangesNoBit) {
  options_ = mixture_.Options(GetParam());
  ASSERT_OK_AND_ASSIGN(const auto forced, LoadBackend(options_));
  options_.grouped_from = 0;
  ASSERT_OK_AND_ASSIGN(const auto timed, LoadBackend(options_));
  ASSERT_OK_AND_ASSIGN(const auto expected, Drive(*forced, mixture_.Sequences(), {.chunk = 5}));
  ASSERT_OK_AND_ASSIGN(const auto actual, Drive(*timed, mixture_.Sequences(), {.chunk = 5}));
  ExpectIdentical(actual, expected);
}

TEST_P(Experts, AreTimedWithinTheSmallestLimits) {
  for (const int tokens : {1, 3}) {
    ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend({.folder = mixture_.folder,
                                                          .device = GetParam(),
                                                          .kv_cache_tokens = 1024,
                                                          .max_batch_tokens = tokens}));
    ASSERT_OK_AND_ASSIGN(const auto outputs, Drive(*backend, mixture_.Sequences()));
    mixture_.ExpectMatches(outputs);
  }
}

TEST_P(Experts, RefuseASwitchThatWouldChangeTheBits) {
  options_ = mixture_.Options(GetParam());
  options_.grouped_from = kMaxSelectedTokens + 2;
  EXPECT_THAT(LoadBackend(options_), FailsWith("1 to 33 tokens, not at 34"));
}

// bitsandbytes leaves this family's experts in 16 bits.
TEST_P(Experts, ThatACheckpointLeftIn16BitsArePackedByQuantize) {
  const TestModel model = TestModel::Named("granite-moe-nf4");
  options_ = model.Options(GetParam());
  ASSERT_OK_AND_ASSIGN(const auto stored, LoadBackend(options_));
  for (const Quantize quantize : {Quantize::kNf4, Quantize::kAffine4}) {
    options_.quantize = quantize;
    ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
    EXPECT_LT(backend->info().weight_bytes, stored->info().weight_bytes * 2 / 3);
    ASSERT_OK_AND_ASSIGN(const auto outputs, Drive(*backend, model.Sequences()));
    EXPECT_LT(model.GapOf(outputs).mean, 0.5);
  }
}

// A GPU replays what it recorded, and its memory starts out as anything.
TEST(Blocks, GiveTheSameBitsWhenWorkRunsLate) {
  for (const char* name : {"gemma4-bf16", "gemma4-moe-nf4", "granite-moe-affine4"}) {
    SCOPED_TRACE(name);
    const TestModel model = TestModel::Named(name);
    BackendOptions options = model.Options("cpu");
    ASSERT_OK_AND_ASSIGN(const auto cpu, LoadBackend(options));
    options.grouped_from = 0;
    ASSERT_OK_AND_ASSIGN(const auto queued,
                         StartBackend(std::make_unique<QueuedDevice>(256 << 20), {}, options));
    ASSERT_OK_AND_ASSIGN(const auto expected, Drive(*cpu, model.Sequences(), {.chunk = 50}));
    ASSERT_OK_AND_ASSIGN(const auto actual, Drive(*queued, model.Sequences(), {.chunk = 50}));
    ExpectIdentical(actual, expected);
  }
}

class BenchmarkShape : public testing::Test {
 protected:
  static ModelSpec Read(const std::string& name) {
    return LoadModelSpec(FolderCheckpoint("bench/shapes/" + name)).value();
  }

  const ModelSpec qwen_ = Read("qwen3-30b-a3b");
  // Its weights, in one layer and outside the layers.
  static constexpr double kAttention = 2048 * (2 * 4096 + 2 * 512), kRouter = 128 * 2048;
  static constexpr double kExpert = 3 * 2048 * 768, kHead = 151936 * 2048;
};

TEST_F(BenchmarkShape, ItsSizeCountsEveryExpert) {
  constexpr double kPacked = 48 * (kAttention + 128 * kExpert) + 2 * kHead;
  ASSERT_OK_AND_ASSIGN(const WeightSizes dense,
                       MeasureWeights(qwen_, *RandomWeights(qwen_, Quantize::kNo)));
  EXPECT_EQ(dense.bytes, 2 * (kPacked + 48 * kRouter));
  EXPECT_EQ(dense.quantized_bytes, 4.5 / 8 * kPacked + 2 * 48 * kRouter);
  ASSERT_OK_AND_ASSIGN(const WeightSizes packed,
                       MeasureWeights(qwen_, *RandomWeights(qwen_, Quantize::kAffine4)));
  EXPECT_EQ(packed.bytes, dense.quantized_bytes);
}

TEST_F(BenchmarkShape, ATokenCostsOnlyItsOwnExperts) {
  Capacity capacity;
  EstimateCosts(qwen_, capacity);
  constexpr double kLayer = kAttention + kRouter + 8 * kExpert;
  EXPECT_DOUBLE_EQ(capacity.scored_position_cost, kHead / (48 * kLayer));
}

// The features that keep a layer's two blocks from their fused forms on CUDA.
std::string Unfused(const LayerSpec& layer) {
  return absl::StrCat(FeatureNames(UnfusableMixerFeatures(layer)), "; ",
                      FeatureNames(UnfusableFeedForwardFeatures(layer)));
}

TEST_F(BenchmarkShape, AFeatureThatNoFusedBlockListsKeepsItsBlockPlain) {
  const LayerSpec dense = Read("llama-3.1-8b").layers[0], mixture = qwen_.layers[0];
  for (const char* shape : {"qwen3.5-35b-a3b", "gemma-4-31b", "gemma-4-26b-a4b"}) {
    for (const LayerSpec& layer : Read(shape).layers) EXPECT_EQ(Unfused(layer), "; ") << shape;
  }
  EXPECT_EQ(Unfused(dense), "; ");
  EXPECT_EQ(Unfused(mixture), "; ");

  using Change = std::function<void(LayerSpec&)>;
  const auto with = [](LayerSpec layer, const Change& change) {
    change(layer);
    return Unfused(layer);
  };
  const std::pair<Change, const char*> of_both[] = {
      {[](LayerSpec& l) { l.attention().key_norm.emplace(); }, "uneven QK norms; "},
      {[](LayerSpec& l) { l.input.emplace(); }, "; per-layer input"},
      {[](LayerSpec& l) {
         l.mixer = RecurrenceLayerSpec();
         l.residual_scale = 0.5;
       },
       "residual scale; "},
      {[&](LayerSpec& l) {
         l.feed_forward = dense.feed_forward;
         l.feed_forward->input_is_given = true;
         l.mixture = mixture.mixture;
       },
       "; given input"}};
  for (const auto& [change, unfused] : of_both) {
    EXPECT_EQ(with(dense, change), unfused);
    EXPECT_EQ(with(mixture, change), unfused);
  }
}

}  // namespace
}  // namespace nibble::test
