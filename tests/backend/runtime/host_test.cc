// What the back end asks of a device, and how it sizes itself, on a device with a GPU's manners.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "backend/checkpoint/checkpoint.h"
#include "backend/checkpoint/packed_adapter.h"
#include "backend/open/load.h"
#include "backend/runtime/startup/start.h"
#include "backend/runtime/step/decode_graphs.h"
#include "tests/backend/runtime/models.h"
#include "tests/backend/runtime/queued_device.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::Not;

constexpr size_t kMiB = 1 << 20;

class Host : public testing::Test {
 protected:
  absl::Status Start(size_t total_bytes = 64 * kMiB, size_t taken_by_others = 0) {
    backend_.reset();
    auto device = std::make_unique<QueuedDevice>(total_bytes);
    device->used_bytes = taken_by_others;
    device_ = device.get();
    counts_ = device->counts;
    ASSIGN_OR_RETURN(backend_, StartBackend(std::move(device), profile_, options_));
    *counts_ = {};
    return absl::OkStatus();
  }

  static StepPlan Prompt(const SlotReset& reset = {}) {
    return {{reset},
            {{.prompt_length = 2, .tokens = {5, 6}, .page_tables = {{0}}, .sample = true}}};
  }
  static StepPlan Decode(int position) {
    StepPlan plan{.rows = Prompt().rows};
    plan.rows[0].position = position;
    plan.rows[0].tokens = {kLastSampled};
    return plan;
  }

  const TestModel model_ = TestModel::Named("llama-bf16");
  BackendOptions options_ = model_.Options("cpu");
  DeviceProfile profile_{.slots = 32,
                         .max_batch_tokens = 128,
                         .memory_fraction = 0.9,
                         .memory_flag = "--gpu-memory-fraction",
                         .warm_up_tokens = 100};
  QueuedDevice* device_ = nullptr;
  std::shared_ptr<QueuedDevice::Counts> counts_;
  std::unique_ptr<Backend> backend_;
};

TEST(DecodeBuckets, GrowUpToTheSlots) {
  EXPECT_THAT(DecodeBuckets(1), ElementsAre(1));
  EXPECT_THAT(DecodeBuckets(6), ElementsAre(1, 2, 4, 6));
  EXPECT_THAT(DecodeBuckets(160), ElementsAre(1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160));
}

TEST_F(Host, WorkThatRunsLateGivesTheSameBits) {
  // More sequences with states than there are staging rows, and than there are slots.
  std::vector<Sequence> sequences = model_.Sequences();
  for (int i = 0; i < 21; ++i) {
    sequences.push_back({.prompt = {3, 40 + i, 9},
                         .generate = 2 + i % 7,
                         .scored = i % 3 == 0,
                         .top_logprobs = i % 4,
                         .reset = {.sampling = {.temperature = 1, .frequency_penalty = 1},
                                   .logit_bias = {{100 + i, 12.0f}}}});
  }
  options_.kv_cache_tokens *= 2;
  ASSERT_OK(Start());
  ASSERT_OK_AND_ASSIGN(const auto cpu, LoadBackend(options_));
  ASSERT_OK_AND_ASSIGN(const auto expected, Drive(*cpu, sequences, {.chunk = 50}));
  ASSERT_OK_AND_ASSIGN(const auto actual, Drive(*backend_, sequences, {.chunk = 50}));
  ExpectIdentical(actual, expected);
  EXPECT_EQ(counts_->allocations, 0);
}

TEST_F(Host, AnAdapterTakesAPlaceWithoutAllocatingOrWaiting) {
  options_.adapters = {DataPath("adapters/llama-bf16-all")};
  options_.adapter_places = 2;
  ASSERT_OK(Start());
  const auto score_with = [&](int adapter) {
    StepPlan prompt = Prompt(), decode = Decode(2);
    prompt.rows[0].adapter = decode.rows[0].adapter = adapter;
    decode.rows[0].score_sample = true;
    EXPECT_OK(RunStep(*backend_, prompt));
    return RunStep(*backend_, decode).value().rows[0].sampled.at(0).logprob;
  };
  const float base = score_with(kNoAdapter), adapted = score_with(0);
  ASSERT_NE(base, adapted);

  const ModelSpec spec = LoadModelSpec(*OpenCheckpoint(options_.folder)).value();
  PackedAdapter weights =
      PackedAdapter::Of(Adapter::Open(options_.adapters[0], spec).value()).value();
  *counts_ = {};
  ASSERT_OK(backend_->LoadAdapter(2, weights));
  EXPECT_EQ(counts_->allocations + counts_->uploads + counts_->waits, 0);
  EXPECT_EQ(score_with(1), base);
  EXPECT_EQ(score_with(2), adapted);
  ASSERT_OK(backend_->LoadAdapter(2, {}));  // Nothing of the last tenant stays in use.
  EXPECT_EQ(score_with(2), base);

  for (const int adapter : {0, 3}) {
    EXPECT_THAT(backend_->LoadAdapter(adapter, weights), FailsWith("not one of"));
  }
  weights.factors.begin()->second.rank = 80;
  EXPECT_THAT(backend_->LoadAdapter(1, weights), FailsWith("larger than a place"));
}

TEST_F(Host, ADecodeStepIsOneSmallUploadAReplayAndADownload) {
  ASSERT_OK(Start());
  ASSERT_OK(RunStep(*backend_, Prompt()));
  *counts_ = {};
  ASSERT_OK(backend_->Forward(Decode(2)));
  EXPECT_EQ(counts_->uploads, 1);
  EXPECT_LT(counts_->uploaded_bytes, 256);
  EXPECT_EQ(counts_->replays, 1);
  EXPECT_EQ(counts_->launches, 0);
  EXPECT_EQ(counts_->downloads, 1);
  EXPECT_EQ(counts_->waits, 0);
}

TEST_F(Host, MaskedStepsOverlapAndReplayTheSameRecording) {
  ASSERT_OK(Start());
  const auto sample_only = [&](TokenId token) {
    std::vector<uint32_t> mask(MaskWords(backend_->info().vocabulary_size));
    mask[0] = 1u << token;
    return backend_->Sample(std::vector<RowMask>{mask});
  };
  StepPlan first = Prompt(), second = Decode(2);
  first.rows[0].masked = second.rows[0].masked = true;
  ASSERT_OK(backend_->Forward(first));
  ASSERT_OK(sample_only(7));
  *counts_ = {};
  ASSERT_OK(backend_->Forward(second));
  ASSERT_OK(sample_only(9));
  EXPECT_EQ(counts_->replays, 1);
  EXPECT_EQ(counts_->launches, 2);  // Sample and accept.
  EXPECT_EQ(counts_->waits, 0);
  for (const TokenId token : {7, 9}) {
    EXPECT_EQ(backend_->Wait(absl::InfiniteFuture()).value()->rows[0].sampled.at(0).token, token);
  }

  ASSERT_OK(backend_->Forward(second));
  device_->busy = true;
  EXPECT_FALSE(backend_->IdleUntilSample().value());
  device_->busy = false;
  EXPECT_TRUE(backend_->IdleUntilSample().value());
}

TEST_F(Host, StatesAreUploadedOnceAndOnlyIfNeeded) {
  ASSERT_OK(Start());
  // A ban that ends where the prompt does is no ban.
  ASSERT_OK(RunStep(*backend_, Prompt({.stop_tokens = {2}, .first_stop_position = 2})));
  EXPECT_EQ(counts_->uploads, 1);

  *counts_ = {};
  ASSERT_OK(backend_->Forward(Prompt({.sampling = {.presence_penalty = 1}})));
  ASSERT_OK(backend_->Forward(Decode(2)));
  EXPECT_EQ(counts_->uploads, 3);
  EXPECT_EQ(counts_->waits, 0);
}

TEST_F(Host, AStepWithoutOutputsSkipsTheLastBlockAndTheHead) {
  ASSERT_OK(Start());
  StepPlan plan = Prompt();
  ASSERT_OK(RunStep(*backend_, plan));
  const int with_head = counts_->launches;

  *counts_ = {};
  plan.rows[0].sample = false;
  ASSERT_OK_AND_ASSIGN(const StepResult result, RunStep(*backend_, plan));
  // Gather; norm, gate, up, activation, down and add; norm, logits, sample and accept.
  EXPECT_EQ(counts_->launches, with_head - 11);
  EXPECT_EQ(counts_->downloads, 0);
  EXPECT_TRUE(result.rows.at(0).sampled.empty());
}

TEST_F(Host, AStepThatMissesTheDeadlineStaysOutstanding) {
  ASSERT_OK(Start());
  ASSERT_OK(backend_->Forward(Prompt()));
  device_->busy = true;
  EXPECT_FALSE(backend_->Wait(absl::Now()).value().has_value());
  device_->busy = false;
  EXPECT_TRUE(backend_->Wait(absl::Now()).value().has_value());
  EXPECT_THAT(backend_->Wait(absl::Now()), FailsWith("no step"));
}

TEST_F(Host, AFaultInALaunchIsFinal) {
  ASSERT_OK(Start());
  device_->fault = Invalid("bad launch");
  const absl::Status failed = backend_->Forward(Prompt());
  EXPECT_EQ(failed, absl::InternalError("bad launch"));
  device_->fault = absl::OkStatus();
  EXPECT_EQ(backend_->Forward(Prompt()), failed);
  EXPECT_EQ(backend_->Wait(absl::InfiniteFuture()).status(), failed);
}

TEST_F(Host, AFaultAtAFenceIsFinal) {
  ASSERT_OK(Start());
  ASSERT_OK(backend_->Forward(Prompt()));
  device_->fault = absl::UnavailableError("fell off the bus");
  EXPECT_THAT(backend_->Wait(absl::InfiniteFuture()), FailsWith("fell off"));
  device_->fault = absl::OkStatus();
  EXPECT_THAT(backend_->Forward(Prompt()), FailsWith("fell off"));
}

TEST_F(Host, TheBuilderChoosesTheLayers) {
  profile_.build_layers = [](const ModelSpec& spec, Loader& loader, const Limits& limits) {
    EXPECT_EQ(limits.slots, 16);
    loader.Account({}, 1000);
    return BuildPlainLayers(spec, loader, limits);
  };
  ASSERT_OK(Start());
  ASSERT_OK_AND_ASSIGN(const auto plain, LoadBackend(options_));
  EXPECT_EQ(backend_->info().weight_bytes, plain->info().weight_bytes + 1000);
}

TEST_F(Host, TheLastBlockGetsOnlyTheTokensWhoseLogitsAreWanted) {
  struct Watcher final : Block {
    absl::Status Run(const Pass& pass) override {
      tokens->push_back(pass.tokens);
      return block->Run(pass);
    }
    std::unique_ptr<Block> block;
    std::vector<int>* tokens = nullptr;
  };
  std::vector<int> tokens;
  profile_.build_layers = [&](const ModelSpec& spec, Loader& loader, const Limits& limits) {
    Blocks blocks = BuildPlainLayers(spec, loader, limits).value();
    auto watcher = std::make_unique<Watcher>();
    watcher->block = std::move(blocks.back());
    watcher->tokens = &tokens;
    blocks.back() = std::move(watcher);
    return blocks;
  };
  ASSERT_OK(Start());
  const auto run = [&](bool sample, const std::vector<TokenId>& targets) {
    StepPlan plan = Prompt();
    plan.rows[0] = {.prompt_length = 5, .tokens = {5, 6, 7, 8, 9}, .page_tables = {{0}}};
    plan.rows[0].sample = sample;
    plan.rows[0].targets = targets;
    tokens.clear();
    EXPECT_OK(RunStep(*backend_, plan));
    return tokens;
  };
  EXPECT_THAT(run(true, {}), ElementsAre(1));
  EXPECT_THAT(run(true, {6, 7}), ElementsAre(3));
  EXPECT_THAT(run(true, {6, 7, 8, 9}), ElementsAre(5));
  EXPECT_THAT(run(false, {}), ElementsAre());
}

// The model's cache takes 512 bytes a token, and its context is 2,048 tokens.
class Sizes : public Host {
 protected:
  Sizes() { options_ = {.folder = model_.folder}; }
  int cache_tokens() const { return backend_->capacity().CacheTokens(); }
};

TEST_F(Sizes, TheCacheFillsTheFractionAfterTheRecordings) {
  profile_.memory_fraction = 0.5;
  ASSERT_OK(Start(40 * kMiB));
  EXPECT_LE(device_->used_bytes, 20 * kMiB);
  EXPECT_GT(device_->used_bytes, 20 * kMiB - 512 * device_->page_tokens());
}

TEST_F(Sizes, TheCacheLeavesWhatOthersHaveTaken) {
  ASSERT_OK(Start(40 * kMiB, 20 * kMiB));
  EXPECT_LT(device_->used_bytes, 40 * kMiB);
  EXPECT_GT(device_->used_bytes, 39 * kMiB);
}

TEST_F(Sizes, TheDefaultCacheIsNoMoreThanTheSlotsCanUse) {
  options_.max_running = 3;
  ASSERT_OK(Start());
  EXPECT_EQ(cache_tokens(), 3 * 2048);
  EXPECT_EQ(backend_->capacity().max_context, 2048);
}

TEST_F(Sizes, OnlyTheDefaultContextShrinksToTheCache) {
  profile_.max_cache_bytes = 512 * 256;
  ASSERT_OK(Start());
  EXPECT_EQ(cache_tokens(), 256);
  EXPECT_EQ(backend_->capacity().max_context, 256);

  options_.max_context = 1024;
  ASSERT_OK(Start());
  EXPECT_EQ(cache_tokens(), 1024);
  EXPECT_EQ(backend_->capacity().max_context, 1024);
}

TEST_F(Sizes, ADefaultGivesWayToTheOtherFlag) {
  options_.max_batch_tokens = 5;
  ASSERT_OK(Start());
  EXPECT_EQ(backend_->capacity().slots, 5);

  options_.max_batch_tokens = 0;
  options_.max_running = 200;
  ASSERT_OK(Start());
  EXPECT_EQ(backend_->capacity().max_batch_tokens, 200);
}

TEST_F(Sizes, TheSmallestLimitsWork) {
  options_.max_batch_tokens = 1;
  options_.max_context = 2;
  options_.kv_cache_tokens = 2;
  ASSERT_OK(Start());
  ASSERT_OK_AND_ASSIGN(const auto outputs, Drive(*backend_, {{.prompt = {1}, .generate = 2}}));
  EXPECT_EQ(outputs[0].generated.size(), 2);
}

TEST_F(Sizes, CostsFollowTheShape) {
  ASSERT_OK(Start());
  constexpr double kLayerWeights = 64 * (128 + 64 + 64 + 128 + 3 * 128);
  EXPECT_DOUBLE_EQ(backend_->capacity().token_operations, 4 * kLayerWeights);
  EXPECT_DOUBLE_EQ(backend_->capacity().attended_position_cost, 2 * 128 / kLayerWeights);
  EXPECT_DOUBLE_EQ(backend_->capacity().scored_position_cost, 384 * 64 / (2 * kLayerWeights));
}

TEST_F(Sizes, WeightsThatDoNotFitAreRefusedWithTheAdviceThatHelps) {
  // The matrices take 0.23 MiB in bf16, and 0.07 MiB in 4 bits.
  profile_.memory_fraction = 1;
  EXPECT_THAT(Start(kMiB / 8), AllOf(FailsWith("need 0.23 MiB"), FailsWith("has 0.12 MiB"),
                                     FailsWith("--quantize"), Not(FailsWith("--gpu-memory"))));
  EXPECT_THAT(Start(kMiB / 32), AllOf(FailsWith("smaller model"), Not(FailsWith("--quantize"))));
  profile_.memory_fraction = 0.1;
  EXPECT_THAT(Start(kMiB), FailsWith("raise --gpu-memory-fraction"));
  EXPECT_EQ(counts_->matrices + counts_->allocations, 0);
}

TEST_F(Sizes, LimitsThatDoNotFitAreRefusedBeforeLoading) {
  options_.max_batch_tokens = 20000;
  EXPECT_THAT(Start(8 * kMiB), FailsWith("--max-batch-tokens"));
  EXPECT_EQ(counts_->matrices, 0);
  profile_.memory_fraction = 0.1;
  EXPECT_THAT(Start(), AllOf(FailsWith("--max-batch-tokens"), FailsWith("--gpu-memory-fraction")));
  EXPECT_EQ(counts_->matrices, 0);

  options_ = {.folder = model_.folder, .max_context = 2048};
  EXPECT_THAT(Start(10 * kMiB), FailsWith("--max-context 2048 needs a KV cache of 1.00 MiB"));
  EXPECT_EQ(counts_->matrices, 0);
}

TEST_F(Sizes, ACacheThatTheRecordingsLeaveNoRoomForIsRefused) {
  options_.kv_cache_tokens = 12 * kMiB / 512;
  EXPECT_THAT(Start(16 * kMiB), FailsWith("--kv-cache-tokens"));
  options_.graphs = false;
  EXPECT_OK(Start(16 * kMiB));
}

}  // namespace
}  // namespace nibble::test
