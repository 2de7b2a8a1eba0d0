// What a plan can ask for, and what it cannot.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <numeric>

#include "backend/open/load.h"
#include "tests/backend/runtime/device_fixture.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::Lt;

constexpr int kVocabulary = 384;
constexpr TokenId kA = 50, kB = 60, kC = 70;

std::vector<uint32_t> Allowing(std::initializer_list<TokenId> tokens) {
  std::vector<uint32_t> mask(MaskWords(kVocabulary));
  for (const TokenId token : tokens) mask[token / 32] |= 1u << token % 32;
  return mask;
}

class Steps : public OnEachDevice {
 protected:
  void SetUp() override {
    OnEachDevice::SetUp();
    if (IsSkipped() || HasFailure()) return;
    ASSERT_OK(Reload());
  }

  absl::Status Reload() {
    ASSIGN_OR_RETURN(backend_, LoadBackend(options_));
    return absl::OkStatus();
  }

  // Six tokens after the first case's prompt.
  std::vector<TokenId> Generate(const SlotReset& reset) {
    const Sequence sequence{.prompt = first_.prompt_ids, .generate = 6, .reset = reset};
    return Drive(*backend_, {sequence}).value()[0].ids();
  }

  // Biases so large that the model's own logits do not matter.
  static SlotReset Favouring(const SamplingSettings& sampling) {
    return {.sampling = sampling, .logit_bias = {{kA, 10000}, {kB, 9500}, {kC, 9250}}};
  }

  // The first case's prompt, whole, in a slot and page of the same number.
  void AddPrompt(StepPlan& plan, int slot) const {
    plan.resets.push_back({.slot = slot});
    plan.rows.push_back({.slot = slot,
                         .prompt_length = length_,
                         .tokens = first_.prompt_ids,
                         .page_tables = {{slot}},
                         .sample = true});
  }
  StepRow DecodeRow(int slot) const {
    return {.slot = slot,
            .position = length_,
            .prompt_length = length_,
            .tokens = {kLastSampled},
            .page_tables = {{slot}},
            .sample = true};
  }

  const TestModel::Case& first_ = model_.cases[0];
  const int length_ = static_cast<int>(first_.prompt_ids.size());
  std::unique_ptr<Backend> backend_;
};
NIBBLE_ON_EACH_DEVICE(Steps);

TEST_P(Steps, OneTokenTakesGemvAndMoreTakeQmm) {
  StepPlan prompts;
  for (int slot = 0; slot < 3; ++slot) AddPrompt(prompts, slot);
  EXPECT_EQ(RunStep(*backend_, prompts).value().path, LinearPath::kQmm);
  EXPECT_EQ(RunStep(*backend_, {.rows = {DecodeRow(0)}}).value().path, LinearPath::kGemv);
  EXPECT_EQ(RunStep(*backend_, {.rows = {DecodeRow(1), DecodeRow(2)}}).value().path,
            LinearPath::kQmm);
}

TEST_P(Steps, EveryRowCountDecodes) {
  options_.max_running = 70;
  options_.kv_cache_tokens = 70 * 64;
  ASSERT_OK(Reload());
  std::vector<Sequence> sequences;
  for (const int rows : {70, 49, 33, 25, 17, 9, 5, 3}) {
    SCOPED_TRACE(absl::StrCat(rows, " rows"));
    sequences.assign(rows, {.prompt = first_.prompt_ids, .generate = 3, .scored = false});
    ASSERT_OK_AND_ASSIGN(const auto outputs, Drive(*backend_, sequences));
    for (const Output& output : outputs) {
      EXPECT_THAT(output.ids(), testing::ElementsAreArray(first_.greedy_ids.data(), 3));
    }
  }
}

// After a preemption, generated tokens are computed again, and nothing is sampled from them.
TEST_P(Steps, DecodeRowsMayScoreOrStaySilent) {
  StepPlan prompts, plan;
  for (int slot = 0; slot < 3; ++slot) {
    AddPrompt(prompts, slot);
    plan.rows.push_back(DecodeRow(slot));
  }
  ASSERT_OK(RunStep(*backend_, prompts));
  for (StepRow& row : plan.rows) row.tokens = {first_.greedy_ids[0]};
  plan.rows[0].sample = false;
  plan.rows[2].score_sample = true;

  ASSERT_OK_AND_ASSIGN(StepResult result, RunStep(*backend_, plan));
  EXPECT_TRUE(result.rows[0].sampled.empty());
  EXPECT_EQ(result.rows[1].sampled.at(0).token, first_.greedy_ids[1]);
  EXPECT_NEAR(result.rows[2].sampled.at(0).logprob, first_.greedy_logprobs[1],
              model_.tolerance.worst);

  plan.rows[0].targets = plan.rows[2].targets = {first_.greedy_ids[1]};
  ASSERT_OK_AND_ASSIGN(result, RunStep(*backend_, plan));
  for (const ScoredToken& scored :
       {result.rows[0].targets.at(0), result.rows[2].targets.at(0), result.rows[2].sampled.at(0)}) {
    EXPECT_EQ(scored.token, first_.greedy_ids[1]);
    EXPECT_NEAR(scored.logprob, first_.greedy_logprobs[1], model_.tolerance.worst);
  }
}

TEST_P(Steps, DeterministicRowsOfGeneratedTokensGiveDecodesBits) {
  options_.deterministic = true;
  options_.max_running = 2;  // Fewer than the step's rows of attention.
  ASSERT_OK(Reload());
  ASSERT_OK_AND_ASSIGN(const auto outputs,
                       Drive(*backend_, {{.prompt = first_.prompt_ids, .generate = 5}}));
  const std::vector<TokenId> ids = outputs[0].ids();
  const auto again = [&](int tokens) {
    StepRow row = DecodeRow(0);
    row.tokens.assign(ids.begin(), ids.begin() + tokens);
    row.targets.assign(ids.begin() + 1, ids.begin() + tokens);
    row.page_tables = {{0, 2}};
    row.score_sample = true;
    return row;
  };
  StepPlan prompt, plan;
  AddPrompt(prompt, 0);
  ASSERT_OK(RunStep(*backend_, prompt));
  AddPrompt(plan, 1);
  plan.rows.push_back(again(3));
  ASSERT_OK_AND_ASSIGN(StepResult result, RunStep(*backend_, plan));
  Output actual{.generated = result.rows[1].targets};
  actual.generated.push_back(result.rows[1].sampled.at(0));
  ExpectIdentical({actual}, {{.generated = {&outputs[0].generated[1], &outputs[0].generated[4]}}});

  plan.rows[1] = again(4);
  plan.rows[1].position -= 1;
  EXPECT_THAT(backend_->Forward(plan), FailsWith("spans the prompt's end"));
}

TEST_P(Steps, ScoresPartOfAPromptInSeveralSlices) {
  const TestModel::Case& longest = model_.cases.back();
  constexpr int kFirst = 37, kCount = 101;  // The head takes 32 rows at a time.
  const std::vector<TokenId>& prompt = longest.prompt_ids;
  StepRow row{.prompt_length = static_cast<int>(prompt.size()),
              .tokens = prompt,
              .page_tables = {std::vector<int32_t>(backend_->capacity().pages)},
              .first_scored = kFirst,
              .targets = {prompt.begin() + kFirst + 1, prompt.begin() + kFirst + 1 + kCount},
              .sample = true,
              .top_logprobs = kMaxTopLogprobs};
  std::iota(row.page_tables[0].rbegin(), row.page_tables[0].rend(), 0);

  ASSERT_OK_AND_ASSIGN(const StepResult result, RunStep(*backend_, {{SlotReset{}}, {row}}));
  const RowResult& scored = result.rows.at(0);
  EXPECT_EQ(scored.sampled.at(0).token, longest.greedy_ids[0]);
  EXPECT_TRUE(scored.sampled[0].top.empty());
  ASSERT_EQ(scored.targets.size(), kCount);
  for (int i = 0; i < kCount; ++i) {
    const ScoredToken& target = scored.targets[i];
    EXPECT_EQ(target.token, row.targets[i]);
    EXPECT_NEAR(target.logprob, longest.prompt_logprobs[kFirst + i], model_.tolerance.worst);
    ASSERT_EQ(target.top.size(), kMaxTopLogprobs);
    EXPECT_GE(target.top[0].logprob, std::max(target.logprob, target.top[1].logprob));
  }
}

TEST_P(Steps, PenaltiesCountWhatIsGenerated) {
  EXPECT_THAT(Generate(Favouring({})), Each(kA));
  EXPECT_THAT(Generate(Favouring({.frequency_penalty = 1000})),
              ElementsAre(kA, kB, kC, kA, kB, kC));
  EXPECT_THAT(Generate(Favouring({.presence_penalty = 1000})), ElementsAre(kA, kB, kC, kA, kA, kA));
}

TEST_P(Steps, AResetRebuildsTheCountsOrClearsThem) {
  SlotReset resumed = Favouring({.frequency_penalty = 1000});
  resumed.prompt = {kC};
  resumed.output = {kA, kB, kA};
  EXPECT_THAT(Generate(resumed), ElementsAre(kC, kB, kC, kA, kB, kC));

  SlotReset repeating = Favouring({.repetition_penalty = 2});
  repeating.prompt = {kA};
  EXPECT_THAT(Generate(repeating), ElementsAre(kB, kC, kA, kA, kA, kA));

  EXPECT_THAT(Generate({}), testing::ElementsAreArray(first_.greedy_ids.data(), 6));
}

TEST_P(Steps, StopTokensAreBannedUntilTheirPosition) {
  SlotReset reset = Favouring({});
  reset.stop_tokens = {kA, kB};
  reset.first_stop_position = length_ + 2;
  EXPECT_THAT(Generate(reset), ElementsAre(kC, kC, kA, kA, kA, kA));

  const TokenId best = first_.greedy_ids[0];
  EXPECT_NE(Generate({.stop_tokens = {best}, .first_stop_position = length_ + 1})[0], best);
  EXPECT_EQ(Generate({.stop_tokens = {best}, .first_stop_position = length_})[0], best);
}

TEST_P(Steps, BannedTokensAreNeverSampledOrNeverFirst) {
  SlotReset reset = Favouring({});
  reset.banned_tokens = {kA};
  reset.banned_first_tokens = {kB};
  reset.first_output_position = length_;
  EXPECT_THAT(Generate(reset), ElementsAre(kC, kB, kB, kB, kB, kB));

  const TokenId best = first_.greedy_ids[0];
  EXPECT_NE(Generate({.banned_tokens = {best}})[0], best);
  EXPECT_NE(Generate({.banned_first_tokens = {best}, .first_output_position = length_})[0], best);
}

TEST_P(Steps, EachSlotHasItsOwnState) {
  std::vector<Sequence> sequences;
  for (int i = 0; i < 40; ++i) {
    sequences.push_back({.prompt = {1}, .generate = 2 + i % 2});
    sequences.back().reset.logit_bias = {{100 + i, 1000}};
  }
  ASSERT_OK_AND_ASSIGN(const auto outputs, Drive(*backend_, sequences));
  for (int i = 0; i < 40; ++i) EXPECT_THAT(outputs[i].ids(), Each(100 + i));
}

TEST_P(Steps, ScoresAreTheModelsOwnWhateverTheBias) {
  const Sequence biased{
      .prompt = first_.prompt_ids, .generate = 1, .top_logprobs = 1, .reset = Favouring({})};
  ASSERT_OK_AND_ASSIGN(const auto outputs, Drive(*backend_, {biased}));
  const ScoredToken& sampled = outputs[0].generated.at(0);
  EXPECT_EQ(sampled.token, kA);
  EXPECT_EQ(sampled.top.at(0).token, first_.greedy_ids[0]);
  EXPECT_NEAR(sampled.top[0].logprob, first_.greedy_logprobs[0], model_.tolerance.worst);
  EXPECT_LT(sampled.logprob, sampled.top[0].logprob);
}

TEST_P(Steps, ASeedGivesTheSameTokensInAnySlot) {
  const Sequence seeded{
      .prompt = {1}, .generate = 12, .reset = {.sampling = {.temperature = 5, .seed = 1}}};
  Sequence other = seeded;
  other.reset.sampling.seed = 2;
  ASSERT_OK_AND_ASSIGN(const auto outputs, Drive(*backend_, {seeded, other, seeded}));
  EXPECT_EQ(outputs[0].ids(), outputs[2].ids());
  EXPECT_NE(outputs[0].ids(), outputs[1].ids());
}

TEST_P(Steps, IdsBeyondTheTokenizerAreNeverSampled) {
  options_.sampleable_tokens = kA;
  ASSERT_OK(Reload());
  EXPECT_THAT(Generate(Favouring({.temperature = 1})), Each(Lt(kA)));
  options_.sampleable_tokens = kVocabulary + 10;
  ASSERT_OK(Reload());
  EXPECT_THAT(Generate(Favouring({})), Each(kA));
}

TEST_P(Steps, MaskedRowsTakeTheirOwnMasksBesideOthers) {
  StepPlan prompts, plan;
  for (int slot = 0; slot < 3; ++slot) {
    AddPrompt(prompts, slot);
    plan.rows.push_back(DecodeRow(slot));
  }
  prompts.rows[0].masked = prompts.rows[2].masked = true;
  const auto a = Allowing({kA}), b = Allowing({kB}), best = Allowing({kA, first_.greedy_ids[0]});
  ASSERT_OK_AND_ASSIGN(StepResult result, RunStep(*backend_, prompts, {a, best}));
  EXPECT_EQ(result.rows[0].sampled.at(0).token, kA);
  EXPECT_EQ(result.rows[1].sampled.at(0).token, first_.greedy_ids[0]);
  EXPECT_EQ(result.rows[2].sampled.at(0).token, first_.greedy_ids[0]);

  plan.rows[0].masked = plan.rows[1].masked = plan.rows[1].score_sample = true;
  plan.rows[1].top_logprobs = 1;
  ASSERT_OK_AND_ASSIGN(result, RunStep(*backend_, plan, {a, b}));
  EXPECT_EQ(result.rows[0].sampled.at(0).token, kA);
  EXPECT_EQ(result.rows[1].sampled.at(0).token, kB);
  EXPECT_EQ(result.rows[1].sampled[0].top.at(0).token, first_.greedy_ids[1]);
  EXPECT_EQ(result.rows[2].sampled.at(0).token, first_.greedy_ids[1]);
}

TEST_P(Steps, ARowWithoutItsMaskSamplesAndCountsNothing) {
  StepPlan prompt, plan{.rows = {DecodeRow(0)}};
  AddPrompt(prompt, 0);
  prompt.resets[0] = Favouring({.frequency_penalty = 1000});
  EXPECT_EQ(RunStep(*backend_, prompt).value().rows[0].sampled.at(0).token, kA);
  plan.rows[0].masked = plan.rows[0].score_sample = true;
  EXPECT_TRUE(RunStep(*backend_, plan, {RowMask()}).value().rows[0].sampled.empty());
  const auto all = Allowing({kA, kB, kC});
  EXPECT_EQ(RunStep(*backend_, plan, {all}).value().rows[0].sampled.at(0).token, kB);
}

TEST_P(Steps, MasksOutOfTurnOrShapeAreRefusedAndChangeNothing) {
  options_.sampleable_tokens = kB;
  ASSERT_OK(Reload());
  const auto sample = [&](const std::vector<RowMask>& masks) { return backend_->Sample(masks); };
  const auto a = Allowing({kA}), padding = Allowing({kB}), none = Allowing({});
  EXPECT_THAT(sample({a}), FailsWith("no step awaits"));
  StepPlan plan;
  AddPrompt(plan, 0);
  plan.rows[0].masked = true;
  ASSERT_OK(backend_->Forward(plan));
  EXPECT_THAT(backend_->Forward(plan), FailsWith("awaits its masks"));
  EXPECT_THAT(backend_->Wait(absl::Now()), FailsWith("awaits its masks"));
  EXPECT_THAT(sample({a, a}), FailsWith("2 masks for 1"));
  EXPECT_THAT(sample({RowMask(a).subspan(1)}), FailsWith("11 words, not 12"));
  EXPECT_THAT(sample({padding}), FailsWith("allows no token"));
  EXPECT_THAT(sample({none}), FailsWith("allows no token"));
  ASSERT_OK(sample({a}));
  EXPECT_EQ(backend_->Wait(absl::InfiniteFuture()).value()->rows[0].sampled.at(0).token, kA);
}

TEST_P(Steps, ARefusedPlanNamesItsFaultAndChangesNothing) {
  StepPlan started;
  AddPrompt(started, 0);
  ASSERT_OK(RunStep(*backend_, started));

  // Were any of these applied in part, slot 0 would lose its last sample or gain a bias.
  StepPlan valid;
  AddPrompt(valid, 1);
  valid.resets.push_back(Favouring({}));
  const Capacity& capacity = backend_->capacity();
  const auto refuses = [&](const char* text,
                           const std::function<void(StepPlan&, SlotReset&, StepRow&)>& edit) {
    StepPlan plan = valid;
    edit(plan, plan.resets[0], plan.rows[0]);
    const absl::Status status = backend_->Forward(plan);
    EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument) << text;
    EXPECT_THAT(status, FailsWith(text));
  };
#define REFUSES(text, ...)                                                              \
  refuses(text, [&]([[maybe_unused]] StepPlan& plan, [[maybe_unused]] SlotReset& reset, \
                    [[maybe_unused]] StepRow& row) { __VA_ARGS__; })
  REFUSES("resets[0]: slot", reset.slot = -1);
  REFUSES("resets[0]: slot", reset.slot = capacity.slots);
  REFUSES("temperature", reset.sampling.temperature = -1);
  REFUSES("temperature", reset.sampling.temperature = INFINITY);
  REFUSES("top_k", reset.sampling.top_k = -1);
  REFUSES("top_p", reset.sampling.top_p = NAN);
  REFUSES("min_p", reset.sampling.min_p = 2);
  REFUSES("repetition_penalty", reset.sampling.repetition_penalty = 0);
  REFUSES("presence_penalty", reset.sampling.presence_penalty = NAN);
  REFUSES("frequency_penalty", reset.sampling.frequency_penalty = INFINITY);
  REFUSES("logit_bias", reset.logit_bias = {{kVocabulary, 1}});
  REFUSES("logit_bias", reset.logit_bias = {{1, NAN}});
  REFUSES("stop_tokens", reset.stop_tokens = {-1});
  REFUSES("prompt holds", reset.prompt = {kVocabulary});
  REFUSES("output holds", reset.output = {kVocabulary});

  REFUSES("number of rows", plan.rows.clear());
  REFUSES("number of rows", plan.rows.resize(capacity.slots + 1));
  REFUSES("rows[0]: slot must", row.slot = -1);
  REFUSES("rows[0]: slot must", row.slot = capacity.slots);
  REFUSES("never reset", row.slot = 2);
  REFUSES("rows[1]: slot 1 is also", plan.rows.push_back(valid.rows[0]));
  REFUSES("number of tokens", row.tokens.clear());
  REFUSES("token count", row.tokens.resize(capacity.max_batch_tokens + 1),
          row.page_tables[0].resize(capacity.pages));
  REFUSES("tokens holds 384", row.tokens[1] = kVocabulary);
  REFUSES("tokens holds -1", row.tokens[0] = kLastSampled);
  REFUSES("tokens holds -2", row.tokens = {-2});
  REFUSES("sampled nothing", row.tokens = {kLastSampled});
  REFUSES("sampled nothing", row = DecodeRow(0));
  REFUSES("position", row.position = -1);
  REFUSES("position", row.position = capacity.max_context - length_ + 1);
  REFUSES("position", row.position = INT_MAX);
  REFUSES("prompt_length", row.prompt_length = -1);
  REFUSES("page_tables has 0 tables", row.page_tables.clear());
  REFUSES("page_tables has 2 tables", row.page_tables.push_back({0}));
  REFUSES("page_tables[0]: it has 1", row.position = capacity.page_tokens - 1);
  REFUSES("page_tables[0]: it holds", row.page_tables[0] = {-1});
  REFUSES("page_tables[0]: it holds", row.page_tables[0] = {capacity.pages});
  REFUSES("first_scored", row.targets = {1}, row.first_scored = -1);
  REFUSES("first_scored", row.targets = {1}, row.first_scored = length_);
  REFUSES("number of targets", row.targets = {1, 1}, row.first_scored = length_ - 1);
  REFUSES("targets holds", row.targets = {kVocabulary});
  REFUSES("masked is set", row.masked = true, row.sample = false);
  REFUSES("top_logprobs", row.top_logprobs = -1);
  REFUSES("top_logprobs", row.top_logprobs = kMaxTopLogprobs + 1);
#undef REFUSES

  ASSERT_OK_AND_ASSIGN(const StepResult result, RunStep(*backend_, {.rows = {DecodeRow(0)}}));
  EXPECT_EQ(result.rows.at(0).sampled.at(0).token, first_.greedy_ids[1]);
  EXPECT_OK(RunStep(*backend_, valid));
}

// The back end then goes away with two steps outstanding.
TEST_P(Steps, AThirdOutstandingStepIsRefused) {
  StepPlan plan;
  AddPrompt(plan, 0);
  ASSERT_OK(backend_->Forward(plan));
  ASSERT_OK(backend_->Forward(plan));
  EXPECT_THAT(backend_->Forward(plan), FailsWith("outstanding"));
  ASSERT_OK(backend_->Wait(absl::InfiniteFuture()));
  EXPECT_OK(backend_->Forward(plan));
}

}  // namespace
}  // namespace nibble::test
