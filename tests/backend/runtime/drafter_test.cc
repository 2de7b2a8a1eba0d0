// A wrong tap, position or norm only lowers acceptance, which no test of answers can see. So these
// hold each drafter's logits to those of its reference class.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_replace.h"
#include "backend/open/load.h"
#include "backend/runtime/startup/start.h"
#include "kernels/reference/sampling.h"
#include "tests/backend/runtime/drafters.h"
#include "tests/backend/runtime/queued_device.h"
#include "tests/kernels/support/devices.h"

namespace nibble::test {
namespace {

// The logits have a standard deviation of about 2. These bound what bf16 activations cost, in the
// target and in the drafter: on average over a drafter's logits, and at the worst of them.
constexpr double kMeanTolerance = 0.04, kWorstTolerance = 0.4;

// One sequence, on pages of its own.
struct Running {
  StepRow Row(const Capacity& capacity, int tokens, int drafts = 0) const {
    const auto first = recorded.ids.begin() + position;
    StepRow row{.slot = slot,
                .position = position,
                .prompt_length = recorded.prompt_length,
                .tokens = {first, first + tokens},
                .sample = position + tokens >= recorded.prompt_length,
                .drafts = drafts,
                .next_token = first[tokens]};
    int taken = (slot - 1) * (capacity.pages / 3);
    for (const CacheGroup& group : capacity.groups) {
      const int first_page = capacity.FirstPage(group, position);
      auto& table =
          row.page_tables.emplace_back(capacity.EndPage(group, row.latest_end()) - first_page);
      std::iota(table.begin(), table.end(), taken + first_page);
      taken += capacity.EndPage(group, static_cast<int>(recorded.ids.size()) + kTestDrafts);
    }
    row.state.pages.resize(capacity.state_pages);
    std::iota(row.state.pages.begin(), row.state.pages.end(), taken);
    return row;
  }

  int known_after() const { return static_cast<int>(recorded.ids.size()) - position - 1; }

  const TestDrafter::Case& recorded;
  int slot;
  int position = 0;
};

class DrafterTest : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    if (device() == "cuda") DeviceOrSkip("cuda");
  }
  static std::string device() {
    const std::string& name = std::get<1>(GetParam());
    return name.substr(0, name.find('_'));
  }

  BackendOptions Options() const {
    BackendOptions options = drafter_.Options(device());
    options.fusion = std::get<1>(GetParam()) != "cuda_unfused";
    return options;
  }

  // Reads a prompt in chunks. The sequences in `beside` decode a token with its last one.
  static void ReadPrompt(Backend& backend, Running& sequence, int chunk,
                         const SamplingSettings& sampling = {}, std::span<Running> beside = {}) {
    StepPlan plan{.resets = {{.slot = sequence.slot, .sampling = sampling}}};
    while (const int left = sequence.recorded.prompt_length - sequence.position) {
      plan.rows = {sequence.Row(backend.capacity(), std::min(chunk, left))};
      sequence.position += std::min(chunk, left);
      for (Running& other : beside.first(left <= chunk ? beside.size() : 0)) {
        plan.rows.push_back(other.Row(backend.capacity(), 1));
        ++other.position;
      }
      Must(RunStep(backend, plan));
      plan.resets.clear();
    }
  }

  // Later drafts follow from earlier ones, so it stops at a near tie that went the other way.
  void Compare(const WatchedBackend& watched, const Running& sequence) {
    const auto& wanted =
        sequence.recorded.drafts.at(sequence.position - sequence.recorded.prompt_length);
    const std::vector<TokenId> drafts = watched.Drafts(sequence.slot);
    drafted_ += kTestDrafts;
    for (int j = 0; j < kTestDrafts && wanted[j].token >= 0; ++j) {
      SCOPED_TRACE(absl::StrCat("position ", sequence.position, ", draft ", j));
      const std::vector<float> logits = watched.Logits(sequence.slot, j);
      double worst = 0;
      for (size_t i = 0; i < wanted[j].logits.size(); ++i) {
        const double gap = std::abs(logits[i * TestDrafter::kLogitStride] -
                                    std::max(wanted[j].logits[i], -kLargestLogit));
        worst = std::max(worst, std::isnan(gap) ? INFINITY : gap);
        if (std::isfinite(wanted[j].logits[i])) gaps_.push_back(gap);
      }
      EXPECT_LE(worst, kWorstTolerance);
      ++compared_;
      if (drafts[j] == wanted[j].token) continue;
      EXPECT_LE(wanted[j].margin, kWorstTolerance) << drafts[j] << " for " << wanted[j].token;
      break;
    }
  }

  const TestDrafter drafter_{std::get<0>(GetParam())};
  std::vector<double> gaps_;
  int drafted_ = 0, compared_ = 0;
};

TEST_P(DrafterTest, MatchesItsReferenceAfterChunksAndPartlyAcceptedSteps) {
  const WatchedBackend watched(Options(), drafter_.head_rows);
  Backend& backend = watched.backend();
  std::vector<Running> all = {
      {drafter_.cases[0], 3}, {drafter_.cases[1], 1}, {drafter_.cases[1], 2}};
  ReadPrompt(backend, all[0], 1);
  ReadPrompt(backend, all[1], 37, {}, std::span(all).first(1));
  ReadPrompt(backend, all[2], 200);

  constexpr int kAccepted[] = {1, 0, 3, 2, 0};
  for (int step = 0;; ++step) {
    const int drafts = step == 2 ? 0 : kTestDrafts;
    StepPlan plan;
    std::vector<std::pair<Running*, int>> rows;
    for (Running& sequence : all) {
      // The last steps are left to one sequence, since a single row has kernels of its own.
      if (sequence.known_after() == 0 || (sequence.slot != 2 && step > 3)) continue;
      const int accepted =
          std::min({kAccepted[(step + sequence.slot) % 5], drafts, sequence.known_after() - 1});
      const auto next = sequence.recorded.ids.begin() + sequence.position + 1;
      std::vector<TokenId> replaced(next, next + accepted);
      replaced.resize(kTestDrafts, next[accepted] ^ 1);
      watched.ReplaceDrafts(sequence.slot, replaced);
      plan.rows.push_back(sequence.Row(backend.capacity(), 1, drafts));
      rows.emplace_back(&sequence, accepted);
    }
    if (rows.empty()) break;
    const StepResult result = Must(RunStep(backend, plan));
    for (size_t i = 0; i < rows.size(); ++i) {
      const auto& [sequence, accepted] = rows[i];
      if (drafts > 0) Compare(watched, *sequence);
      sequence->position += 1 + accepted;
      ASSERT_EQ(result.rows[i].sampled.size(), 1 + accepted);
      ASSERT_EQ(result.rows[i].sampled.back().token, sequence->recorded.ids[sequence->position]);
    }
  }
  ASSERT_GE(compared_, 0.6 * drafted_);
  const double mean = std::reduce(gaps_.begin(), gaps_.end()) / static_cast<double>(gaps_.size());
  EXPECT_LE(mean, kMeanTolerance);
  RecordProperty("gap", absl::StrCat("mean ", mean, ", worst ", std::ranges::max(gaps_), ", over ",
                                     compared_, " of ", drafted_, " drafts"));
}

TEST_P(DrafterTest, KeepsTheAnswerWhenRowsHaveDifferentNumbersOfDrafts) {
  BackendOptions options = Options();
  options.draft.tokens = 0;
  const std::unique_ptr<Backend> backend = Must(
      device() == "queued" ? StartBackend(std::make_unique<QueuedDevice>(256 << 20), {}, options)
                           : LoadBackend(options));
  std::vector<Running> all = {
      {drafter_.cases[0], 1}, {drafter_.cases[1], 2}, {drafter_.cases[1], 3}};
  for (Running& sequence : all) ReadPrompt(*backend, sequence, 200);
  for (const auto& drafts : {std::array{1, 0, 1}, {0, 2, 1}, {1, 2, 3}}) {
    StepPlan plan;
    for (size_t i = 0; i < all.size(); ++i) {
      plan.rows.push_back(all[i].Row(backend->capacity(), 1, drafts[i]));
    }
    const StepResult result = Must(RunStep(*backend, plan));
    for (size_t i = 0; i < all.size(); ++i) {
      ASSERT_FALSE(result.rows[i].sampled.empty());
      for (const ScoredToken& sample : result.rows[i].sampled) {
        ASSERT_EQ(sample.token, all[i].recorded.ids.at(++all[i].position));
      }
    }
  }
}

// At such a temperature only the noise decides. So if the target's sample is among the tokens that
// a drafter can choose, it is the draft.
TEST_P(DrafterTest, SamplesWithTheTargetsNoise) {
  const WatchedBackend watched(Options(), drafter_.head_rows);
  Backend& backend = watched.backend();
  const bool reduced = drafter_.head_rows < backend.info().vocabulary_size;
  const int candidates = std::get<0>(GetParam()) == "dflash2" ? 4 : drafter_.head_rows;
  int right = 0;
  for (uint64_t seed = 0; seed < 24; ++seed) {
    const SamplingSettings sampling{.temperature = 1e5, .seed = seed};
    Running sequence{drafter_.cases[0], 1};
    ReadPrompt(backend, sequence, 200, sampling);
    StepRow row = sequence.Row(backend.capacity(), 1, kTestDrafts);
    row.tokens = {kLastSampled};
    const TokenId sample = Must(RunStep(backend, {.rows = {row}})).rows[0].sampled[0].token;
    const std::vector<TokenId> drafts = watched.Drafts(1);
    right += drafts[0] == sample;
    for (int j = 0; j < kTestDrafts && !reduced; ++j) {
      const std::vector<float> logits = watched.Logits(1, j);
      std::vector<int> choices = reference::TopTokens(logits, candidates);
      std::erase_if(choices, [&](int token) { return logits[token] == -kLargestLogit; });
      const uint64_t key = NoiseKey({.settings = sampling, .position = row.position + 1 + j});
      const auto noise = [key](int token) { return GumbelNoise(key, token); };
      EXPECT_NEAR(noise(drafts[j]), noise(std::ranges::max(choices, {}, noise)), 1e-3);
      if (j == 0 && std::ranges::count(choices, sample) > 0) {
        EXPECT_EQ(drafts[0], sample);
      }
    }
  }
  if (reduced) {
    EXPECT_GE(right, 3);  // Such a head has a third of the tokens, and chance would give none.
  }
}

INSTANTIATE_TEST_SUITE_P(
    , DrafterTest,
    testing::Combine(testing::ValuesIn(DrafterNames()),
                     testing::Values("cpu", "queued", "cuda", "cuda_unfused")),
    [](const auto& test) {
      const std::string& name = std::get<0>(test.param);
      return absl::StrReplaceAll(name, {{"-", "_"}}) + "_" + std::get<1>(test.param);
    });

}  // namespace
}  // namespace nibble::test
