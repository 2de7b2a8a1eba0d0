// Steps that verify drafts, with the lookup drafter. The model drafters have tests of their own.
#include <gmock/gmock.h>

#include "backend/open/load.h"
#include "backend/runtime/startup/start.h"
#include "tests/backend/runtime/device_fixture.h"
#include "tests/backend/runtime/queued_device.h"
#include "tests/backend/runtime/served.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using Source = DraftOptions::Source;

// A bias towards a few tokens makes any model repeat itself, though not all the time.
std::vector<TokenRequest> Requests(const TestModel& model, int page_tokens) {
  std::vector<TokenRequest> requests;
  for (int i = 0; i < 5; ++i) {
    const std::vector<TokenId>& whole = model.cases[i % model.cases.size()].prompt_ids;
    const std::vector<TokenId> prompt(whole.begin(),
                                      whole.begin() + std::min<size_t>(whole.size(), 60 - i));
    requests.push_back({.id = static_cast<RequestId>(i),
                        .prompt = prompt,
                        .prefix_keys = MakePrefixKeys(prompt, "", page_tokens),
                        .sampling = {.temperature = i % 2 ? 0.8f : 0,
                                     .frequency_penalty = i < 3 ? 0.05f : 0,
                                     .seed = 7},
                        .logit_bias = {{20, 30.0f}, {21, 30.0f}, {22 + i, 28.0f}},
                        .max_tokens = 25 + 9 * i,
                        .min_tokens = i == 4 ? 30 : 0,
                        .stop_tokens = {i == 4 ? 21 : 0},
                        .logprobs = true,
                        .top_logprobs = 2});
  }
  return requests;
}

struct Answers {
  std::vector<Output> outputs;
  SchedulerCounts counts;
  int accepted;
};

absl::StatusOr<Answers> Answer(const TestModel& model,
                               absl::StatusOr<std::unique_ptr<Backend>> backend) {
  RETURN_IF_ERROR(backend.status());
  Served served(**backend, /*prefix_cache=*/true);
  for (TokenRequest& request : Requests(model, (*backend)->capacity().page_tokens))
    served.Add(std::move(request));
  RETURN_IF_ERROR(served.Run());
  Answers answers{.counts = served.counts(), .accepted = served.accepted_drafts};
  for (const auto& [id, output] : served.outputs) answers.outputs.push_back(output);
  return answers;
}

class Speculating : public OnEachDevice {};

TEST_P(Speculating, GivesTheBitsOfPlainDecodingInEachKindOfModel) {
  for (const char* name : {"llama-bf16", "mistral-fp4", "qwen3-moe-affine4", "gemma4-affine4",
                           "qwen3.5-affine4", "qwen3.5-moe-nf4"}) {
    const TestModel model = TestModel::Named(name);
    BackendOptions options = model.Options(GetParam());
    options.deterministic = true;
    ASSERT_OK_AND_ASSIGN(const Answers plain, Answer(model, LoadBackend(options)));
    for (const auto& [drafts, graphs] : {std::pair(3, true), std::pair(kMaxDrafts, false)}) {
      SCOPED_TRACE(absl::StrCat(name, " with ", drafts, " drafts"));
      options.draft = {.source = Source::kLookup, .tokens = drafts};
      options.graphs = graphs;
      ASSERT_OK_AND_ASSIGN(const Answers drafted, Answer(model, LoadBackend(options)));
      ExpectIdentical(drafted.outputs, plain.outputs);
      EXPECT_GT(drafted.accepted, 10);
      EXPECT_LT(drafted.accepted, drafted.counts.draft_tokens);
    }
  }
}

// Without --deterministic a GPU packs a row's tokens into one read of the cache.
TEST_P(Speculating, MatchesTheProducerWithoutDeterministicMode) {
  for (const char* name : {"llama-bf16", "qwen3-bf16-window", "gemma4-bf16", "qwen3.5-bf16"}) {
    SCOPED_TRACE(name);
    const TestModel model = TestModel::Named(name);
    BackendOptions options = model.Options(GetParam());
    options.draft = {.source = Source::kLookup, .tokens = 3};
    ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options));
    Served served(*backend, /*prefix_cache=*/false);
    for (size_t i = 0; i < model.cases.size(); ++i)
      served.Add(i, model.cases[i], /*score_prompt=*/false);
    ASSERT_OK(served.Run());
    EXPECT_GT(served.counts().draft_tokens, 0);
    for (size_t i = 0; i < model.cases.size(); ++i) {
      ExpectContinuation(served.outputs[i], model.cases[i], model.tolerance.worst);
    }
  }
}

TEST_P(Speculating, RefusesDraftsThatCouldReachOutOfRange) {
  options_.draft = {.source = Source::kLookup, .tokens = 3};
  ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
  const Capacity& capacity = backend->capacity();
  const StepRow good{.position = 2,
                     .prompt_length = 2,
                     .tokens = {kLastSampled},
                     .page_tables = {{0}},
                     .sample = true,
                     .drafts = 3};
  const auto with = [&](auto change) {
    StepRow row = good;
    change(row);
    return backend->Forward({.rows = {row}});
  };
  ASSERT_OK(RunStep(
      *backend, {{SlotReset{}, SlotReset{.slot = 1}},
                 {{.prompt_length = 2, .tokens = {5, 6}, .page_tables = {{0}}, .sample = true}}}));
  EXPECT_THAT(with([](StepRow& row) { row.drafts = 4; }), FailsWith("drafts must be"));
  EXPECT_THAT(with([](StepRow& row) { row.drafts = -1; }), FailsWith("drafts must be"));
  EXPECT_THAT(with([](StepRow& row) { row.slack = 4; }), FailsWith("slack must be"));
  EXPECT_THAT(with([&](StepRow& row) { row.position = capacity.page_tokens - 3; }),
              FailsWith("needs 2"));
  EXPECT_THAT(with([&](StepRow& row) { row.position = capacity.page_tokens - 4, row.slack = 1; }),
              FailsWith("needs 2"));
  EXPECT_THAT(with([&](StepRow& row) { row.position = capacity.max_context - 3; }),
              FailsWith("position must be"));
  EXPECT_THAT(with([](StepRow& row) {
                row.tokens = {1, 2};
              }),
              FailsWith("one new generated token"));
  EXPECT_THAT(with([](StepRow& row) { row.sample = false; }), FailsWith("must sample"));
  EXPECT_THAT(with([](StepRow& row) { row.next_token = -1; }), FailsWith("next_token"));
  EXPECT_THAT(with([](StepRow& row) { row.slot = 1, row.tokens = {1}; }),
              FailsWith("sampled nothing"));
  EXPECT_OK(RunStep(*backend, {.rows = {good}}));
}

// The masks leave one token at each position, so they decide how many drafts are right.
TEST_P(Speculating, HandsItsDraftsOverForMasks) {
  options_.draft = {.source = Source::kLookup, .tokens = 3};
  ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
  const size_t words = MaskWords(backend->info().vocabulary_size);
  const auto masks_of = [&](const std::vector<TokenId>& tokens) {
    std::vector<uint32_t> masks(tokens.size() * words);
    for (size_t i = 0; i < tokens.size(); ++i) masks[i * words] = 1u << tokens[i];
    return masks;
  };
  StepRow row{.prompt_length = 5,
              .tokens = {5, 6, 7, 8, 9},
              .page_tables = {{0}},
              .sample = true,
              .masked = true};
  ASSERT_OK(RunStep(*backend, {{SlotReset{}}, {row}}, {masks_of({5})}));
  row.position = 5, row.tokens = {kLastSampled}, row.drafts = 3;

  struct Round {
    std::vector<TokenId> drafts, allowed, kept;
  };
  for (const auto& [drafts, allowed, kept] :
       std::vector<Round>{{{6, 7, 8}, {}, {}},
                          {{6, 7, 8}, {6, 7}, {6, 7}},
                          {{8, 9, 5}, {8, 6, 5, 5}, {8, 6}},
                          {{7, 8, 6}, {7, 8, 6, 9}, {7, 8, 6, 9}}}) {
    ASSERT_OK(backend->Forward({.rows = {row}}));
    std::optional<MaskedDrafts> made;
    while (!made) made = backend->Drafts().value();
    EXPECT_EQ(*made, MaskedDrafts{drafts});
    EXPECT_THAT(backend->Sample(std::vector<RowMask>{masks_of({1, 1, 1, 1, 1})}),
                FailsWith("up to 4 positions"));
    ASSERT_OK(backend->Sample(std::vector<RowMask>{masks_of(allowed)}));
    const StepResult result = *backend->Wait(absl::InfiniteFuture()).value();
    EXPECT_EQ(Output{.generated = result.rows[0].sampled}.ids(), kept);
    EXPECT_EQ(result.path, LinearPath::kQmm);
    row.position += static_cast<int>(kept.size());
  }
}

NIBBLE_ON_EACH_DEVICE(Speculating);

// The device runs each kernel as late as it may, and checks what it reads early.
TEST(LateDevice, SpeculatesWithTheSameBitsAndNoAllocation) {
  for (const char* name : {"mistral-fp4", "qwen3.5-affine4"}) {
    const TestModel model = TestModel::Named(name);
    BackendOptions options = model.Options("cpu");
    ASSERT_OK_AND_ASSIGN(const Answers plain, Answer(model, LoadBackend(options)));
    options.draft = {.source = Source::kLookup, .tokens = 2};
    auto device = std::make_unique<QueuedDevice>(256 << 20);
    const std::shared_ptr<QueuedDevice::Counts> counts = device->counts;
    auto backend = StartBackend(std::move(device), {}, options);
    *counts = {};
    ASSERT_OK_AND_ASSIGN(const Answers drafted, Answer(model, std::move(backend)));
    ExpectIdentical(drafted.outputs, plain.outputs);
    EXPECT_GT(drafted.accepted, 10);
    EXPECT_EQ(counts->allocations, 0);
  }
}

TEST(DraftFlags, AutoFallsBackAndOthersAreRefusedByName) {
  BackendOptions options = TestModel::Named("llama-bf16").Options("cpu");
  options.draft = {.source = Source::kAuto};
  EXPECT_EQ(LoadBackend(options).value()->info().drafter, "lookup");
  options.draft = {.source = Source::kMtp};
  EXPECT_THAT(LoadBackend(options).status().message(), testing::HasSubstr("MTP"));
  options.draft = {.source = Source::kAuto, .acceptance = 9};
  EXPECT_THAT(LoadBackend(options), FailsWith("a step has at most 8 tokens"));
  options.draft = {.source = Source::kLookup, .tokens = kMaxDrafts + 1};
  EXPECT_THAT(LoadBackend(options), FailsWith("--draft-tokens"));

  options.max_running = 1;
  options.max_batch_tokens = 4;
  options.draft = {.source = Source::kAuto, .tokens = 4};
  EXPECT_THAT(LoadBackend(options), FailsWith("--max-batch-tokens is 4"));
  options.draft = {.source = Source::kAuto};
  EXPECT_THAT(LoadBackend(options).value()->capacity().draft_counts, testing::ElementsAre(1, 2, 3));
  options.max_batch_tokens = 1;
  EXPECT_EQ(LoadBackend(options).value()->info().drafter, "none");
}

// The plan has room for the drafter, but its graphs, which the device charges for, do not.
TEST(DraftFlags, AutoStartsWhereverNoneDoes) {
  BackendOptions options = TestModel::Named("llama-bf16").Options("cpu");
  const auto start = [&](Source source, size_t bytes) {
    options.draft = {.source = source};
    return StartBackend(std::make_unique<QueuedDevice>(64 * bytes), {.memory_fraction = 1.0 / 64},
                        options);
  };
  size_t bytes = 1 << 20;
  while (!start(Source::kNone, bytes).ok()) bytes += 1 << 20;
  EXPECT_TRUE(absl::IsResourceExhausted(start(Source::kLookup, bytes).status()));
  EXPECT_EQ(start(Source::kAuto, bytes).value()->info().drafter, "none");
}

}  // namespace
}  // namespace nibble::test
