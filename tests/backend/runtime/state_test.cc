// Recurrent states on a real back end: the layout, the sizes, and each way to use a state.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>

#include "backend/cpu/load.h"
#include "backend/cuda/profile.h"
#include "backend/open/load.h"
#include "backend/runtime/startup/own_rows.h"
#include "backend/runtime/startup/sizing.h"
#include "base/math.h"
#include "tests/backend/runtime/device_fixture.h"
#include "tests/backend/runtime/served.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

constexpr size_t kMiB = 1 << 20, kGiB = 1 << 30;

// Every fourth layer has attention.
ModelSpec Hybrid(int layers, int kv_heads, int value_heads) {
  ModelSpec spec{.max_context = 262144, .layers = std::vector<LayerSpec>(layers)};
  for (int i = 0; i < layers; ++i) {
    if (i % 4 == 3) {
      spec.layers[i].mixer =
          AttentionLayerSpec{.query_heads = 16, .kv_heads = kv_heads, .head_dim = 256};
    } else {
      spec.layers[i].mixer = RecurrenceLayerSpec{.heads = {16, value_heads, 128}};
    }
  }
  return spec;
}

TEST(StateLayout, AStateIsAFixedNumberOfPages) {
  const CacheLayout layout = CacheLayout::Of(Hybrid(64, 4, 48), 32768, /*page_tokens=*/64);
  EXPECT_EQ(layout.groups.size(), 1);
  EXPECT_EQ(layout.PageBytes(), 4 * kMiB);
  EXPECT_EQ(layout.first_cells[4], 3 * 50);
  EXPECT_EQ(layout.state_pages, 38);  // 48 layers of 50 cells, and 64 cells in a page.
}

TEST(StateLayout, PagesGrowUntilAPieceHoldsACell) {
  const CacheLayout layout = CacheLayout::Of(Hybrid(40, 2, 32), 32768, /*page_tokens=*/16);
  EXPECT_EQ(layout.SlabPageBytes(), 128 * 128 * sizeof(float));
  EXPECT_EQ(layout.groups.at(0).page_scale, 2);
}

// What the cache of the 27B shape holds, with `used` bytes of `memory` taken.
absl::StatusOr<Capacity> Sized(const BackendOptions& options, const DeviceProfile& profile,
                               size_t memory, size_t used) {
  const ModelSpec spec = Hybrid(64, 4, 48);
  const DraftChoice no_drafter;
  const Sizing sizing(options, profile, spec, no_drafter, "the device", 64, {memory, memory});
  ASSIGN_OR_RETURN(const Limits limits, sizing.ChooseLimits(used));
  ASSIGN_OR_RETURN(const CacheSize cache, sizing.ChooseCache(limits, used));
  Capacity capacity = sizing.layout().ToCapacity(limits, options.deterministic);
  capacity.pages = cache.pages;
  return capacity;
}

TEST(StateSizes, TheFlagCountsTokensBesidesOneState) {
  const DeviceProfile gpu = GpuProfile({.gpu_memory_fraction = 1});
  ASSERT_OK_AND_ASSIGN(const Capacity capacity,
                       Sized({.max_context = 4096, .kv_cache_tokens = 4096}, gpu, kGiB, 0));
  EXPECT_EQ(capacity.pages, 64 + capacity.state_pages);
  EXPECT_EQ(capacity.CacheTokens(), 4096);
  EXPECT_THAT(Sized({}, gpu, 150 * kMiB, 0), FailsWith("no room is left for the KV cache"));
}

TEST(StateSizes, AShareOfAHostHasStatesOnTop) {
  const DeviceProfile cpu = CpuProfile();
  ASSERT_OK_AND_ASSIGN(const Capacity capacity, Sized({}, cpu, 64 * kGiB, 16 * kGiB));
  EXPECT_EQ(capacity.pages, 1024 + 3 * cpu.slots * capacity.state_pages);
}

TEST(StateSizes, ADeterministicStepHoldsAChunk) {
  const DeviceProfile gpu = GpuProfile({.gpu_memory_fraction = 1});
  EXPECT_OK(Sized({.max_batch_tokens = 15}, gpu, kGiB, 0));
  EXPECT_OK(Sized({.max_batch_tokens = 16, .deterministic = true}, gpu, kGiB, 0));
  EXPECT_THAT(Sized({.max_batch_tokens = 15, .deterministic = true}, gpu, kGiB, 0),
              FailsWith("--max-batch-tokens is 15, but with --deterministic"));
}

class Recurrent : public testing::TestWithParam<std::string> {
 protected:
  static constexpr int kPrompt = 45, kSteps = 3;

  void SetUp() override {
    DeviceOrSkip(GetParam());
    options_.deterministic = true;
  }

  // The first kPrompt tokens of the longest case, from `position` on.
  StepRow Prompt(const OwnRows& own, int slot, int position = 0) const {
    const auto first = longest_.prompt_ids.begin();
    StepRow row = own.Prompt(slot, {first, first + kPrompt});
    row.position = position;
    row.tokens.erase(row.tokens.begin(), row.tokens.begin() + position);
    return row;
  }

  // Runs a step of one row, and adds its sample to `output`.
  static void Sample(Backend& backend, const StepRow& row, Output& output) {
    StepPlan plan{.rows = {row}};
    if (output.generated.empty()) plan.resets = {{.slot = row.slot}};
    ASSERT_OK_AND_ASSIGN(const StepResult result, RunStep(backend, plan));
    output.generated.push_back(result.rows[0].sampled.at(0));
  }

  // The same for `first` and the decode rows after it.
  static Output Generate(Backend& backend, const OwnRows& own, const StepRow& first) {
    Output output;
    Sample(backend, first, output);
    for (int step = 0; step < kSteps; ++step) Sample(backend, own.Decode(first.slot, step), output);
    return output;
  }

  const TestModel model_ = TestModel::Named("qwen3.5-bf16");
  const TestModel::Case& longest_ = model_.cases.back();
  BackendOptions options_ = model_.Options(GetParam());
};
NIBBLE_ON_EACH_DEVICE(Recurrent);

TEST_P(Recurrent, ARepeatedPositionChangesNoBit) {
  ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
  const OwnRows own(backend->capacity(), kPrompt, kSteps);
  const Output expected = Generate(*backend, own, Prompt(own, 0));

  Output actual;
  for (int step = -1; step < kSteps; ++step) {
    StepRow late = step < 0 ? Prompt(own, 1) : own.Decode(1, step);
    StepRow again = step < 0 ? Prompt(own, 1, kPrompt - 1) : late;
    late.masked = again.state.repeats = true;
    StepPlan plan{.rows = {late}};
    if (step < 0) plan.resets = {{.slot = 1}};
    ASSERT_OK(RunStep(*backend, plan, {RowMask()}));
    Sample(*backend, again, actual);
  }
  ExpectIdentical({actual}, {expected});
}

TEST_P(Recurrent, ResumingFromASnapshotChangesNoBitOfItOrOfTheAnswer) {
  ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
  const OwnRows own(backend->capacity(), kPrompt, kSteps);
  const Output expected = Generate(*backend, own, Prompt(own, 0));

  const std::vector<int32_t> snapshot = Prompt(own, 2).state.pages;
  StepRow saving = Prompt(own, 1), resuming = Prompt(own, 1, 2 * kRecurrenceChunk);
  saving.state.snapshot = resuming.state.from = snapshot;
  saving.state.snapshot_tokens = resuming.position;
  for (const StepRow& first : {saving, resuming, resuming}) {
    ExpectIdentical({Generate(*backend, own, first)}, {expected});
  }
}

TEST_P(Recurrent, APlanWithABadStateIsRefused) {
  ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
  const OwnRows own(backend->capacity(), kPrompt, kSteps);
  const auto with = [&](const std::function<void(StepRow&)>& edit) {
    StepPlan plan{{SlotReset{}}, {Prompt(own, 0)}};
    edit(plan.rows[0]);
    return backend->Forward(plan);
  };
  const auto with_snapshot = [&](int tokens, int first_page = 0) {
    return with([&](StepRow& row) {
      row.state.snapshot = row.state.pages;
      row.state.snapshot[0] = first_page;
      row.state.snapshot_tokens = tokens;
    });
  };
  EXPECT_THAT(with([](StepRow& row) { row.state.pages.clear(); }), FailsWith("state.pages has 0"));
  EXPECT_THAT(with([](StepRow& row) { row.state.from.resize(1000); }), FailsWith("state.from has"));
  EXPECT_THAT(with([](StepRow& row) { row.state.repeats = true; }), FailsWith("state.repeats"));
  EXPECT_THAT(with([&](StepRow& row) { row = Prompt(own, 0, 5); }), FailsWith("multiples of 16"));
  EXPECT_THAT(with_snapshot(48), FailsWith("state.snapshot_tokens"));
  EXPECT_THAT(with_snapshot(17), FailsWith("no multiple of 16"));
  EXPECT_THAT(with_snapshot(16, backend->capacity().pages), FailsWith("state.snapshot holds"));
}

TEST_P(Recurrent, AHitGivesTheProducersAnswer) {
  for (const bool deterministic : {false, true}) {
    options_.deterministic = deterministic;
    ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
    Served served(*backend, /*prefix_cache=*/true);
    for (const RequestId id : {0, 1, 2}) {
      served.Add(id, longest_, /*score_prompt=*/false);
      ASSERT_OK(served.Run());
      ExpectContinuation(served.outputs[id], longest_, model_.tolerance.worst);
    }
    const int step = backend->capacity().ResumeTokens();
    EXPECT_EQ(served.counts().cached_tokens, 2 * ((longest_.prompt_ids.size() - 16) / step * step));
    if (deterministic) ExpectIdentical({served.outputs[2]}, {served.outputs[0]});
  }
}

TEST_P(Recurrent, APreemptionGivesTheProducersAnswer) {
  const TestModel::Case& urgent = model_.cases.front();
  options_.max_batch_tokens = 40;
  for (const bool deterministic : {false, true}) {
    options_.deterministic = deterministic;
    ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
    // Free slots let a deterministic row compute several generated tokens again.
    const int length = longest_.prompt_ids.size() + longest_.greedy_ids.size();
    Cramped cramped(*backend, static_cast<int>(backend->capacity().PagesOfSequence(length)));
    Served served(cramped, /*prefix_cache=*/true);
    served.Add(0, longest_, /*score_prompt=*/false, /*priority=*/1);
    ASSERT_OK(served.Run([&] { return served.outputs[0].generated.size() >= 3; }));
    served.Add(1, urgent, /*score_prompt=*/false);
    served.Add(2, longest_, /*score_prompt=*/false, /*priority=*/1);
    ASSERT_OK(served.Run());
    EXPECT_EQ(served.counts().preemptions, 1);
    ExpectContinuation(served.outputs[0], longest_, model_.tolerance.worst);
    ExpectContinuation(served.outputs[1], urgent, model_.tolerance.worst);
    if (deterministic) ExpectIdentical({served.outputs[0]}, {served.outputs[2]});
  }
}

TEST_P(Recurrent, AVictimOfAFullCacheResumesWithTheSameBits) {
  constexpr int kLength = 1100, kOutput = 200;
  options_.kv_cache_tokens = 8192;
  ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
  const Capacity& capacity = backend->capacity();
  const auto run = [&](Served& served) {
    for (const RequestId id : {0, 1}) {
      std::vector<TokenId> prompt(kLength);
      for (int i = 0; i < kLength; ++i) prompt[i] = static_cast<TokenId>(RandomWord(id, i) % 256);
      served.Add({.id = id,
                  .prompt = prompt,
                  .prefix_keys = MakePrefixKeys(prompt, "", capacity.page_tokens),
                  .max_tokens = kOutput,
                  .logprobs = true});
    }
    return served.Run();
  };
  Served roomy(*backend, /*prefix_cache=*/false);
  ASSERT_OK(run(roomy));

  // The cache has room for one snapshot, and for a third of each answer.
  const int64_t pages = 2 * capacity.PagesOfSequence(kLength + kOutput / 3) + capacity.state_pages;
  Cramped cramped(*backend, static_cast<int>(pages));
  Served served(cramped, /*prefix_cache=*/true);
  ASSERT_OK(run(served));
  EXPECT_EQ(served.counts().preemptions, 1);
  EXPECT_LE(served.computed_tokens - roomy.computed_tokens, kOutput + 2 * capacity.ResumeTokens());
  ExpectIdentical({served.outputs[0], served.outputs[1]}, {roomy.outputs[0], roomy.outputs[1]});
}

}  // namespace
}  // namespace nibble::test
