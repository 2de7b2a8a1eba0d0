#include "kernels/reference/sampling.h"

#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <set>

#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"
#include "tests/kernels/support/random.h"

namespace nibble::test {
namespace {

using testing::ElementsAre;

// A row of a launch. Its slot is chosen for it.
struct Draw {
  SamplingSettings settings;
  std::vector<float> logits;
  std::vector<TokenState> states;  // Empty for a row that uses none.
  int position = 0;
  uint32_t banned_marks = 0;
  bool skipped = false;
  std::vector<uint32_t> mask;  // Empty for none.
  std::vector<int32_t> drafts;
};

class SampleTest : public DeviceTest {
 protected:
  // Launches the rows together, and checks each token against the reference, and every side effect.
  std::vector<int32_t> Sample(const std::vector<Draw>& draws, int padding_ids = 0) {
    const int count = std::ssize(draws), size = std::ssize(draws[0].logits), slots = count + 1;
    const std::vector<int32_t> slot_of = random_.Permutation(slots);
    // A row that wrongly reads its slot's states finds a huge bias on token 0.
    std::vector<TokenState> known(static_cast<size_t>(slots) * size);
    for (int slot = 0; slot < slots; ++slot) known[slot * size].bias = 1e9f;
    std::vector<SampleRow> layout;
    std::vector<float> values;
    std::vector<int32_t> all_drafts = {0};              // The first draft is no row's.
    std::vector<uint32_t> mask_words(MaskWords(size));  // The first mask is no row's.
    for (int i = 0; i < count; ++i) {
      const Draw& draw = draws[i];
      layout.push_back({draw.settings, draw.skipped ? -1 : slot_of[i], draw.position,
                        !draw.states.empty(), draw.banned_marks});
      if (!draw.mask.empty()) layout.back().mask = mask_words.size() / MaskWords(size);
      layout.back().first_draft = std::ssize(all_drafts);
      layout.back().drafts = std::ssize(draw.drafts);
      all_drafts.insert(all_drafts.end(), draw.drafts.begin(), draw.drafts.end());
      mask_words.insert(mask_words.end(), draw.mask.begin(), draw.mask.end());
      values.insert(values.end(), draw.logits.begin(), draw.logits.end());
      std::ranges::copy(draw.states, &known[slot_of[i] * size]);
    }
    const Buffer<float> logits(device(), values, Alignment::kElement);
    const Buffer<SampleRow> rows(device(), layout);
    const Buffer<TokenState> states(device(), known);
    const Buffer<uint32_t> masks(device(), mask_words, Alignment::kElement);
    const Buffer<int32_t> drafts(device(), all_drafts), tokens(device(), count);
    Must(device().Execute(Must(SampleSpec::Create({count, size, size - padding_ids, slots})),
                          {logits, rows, states, tokens, masks, drafts}));

    const std::vector<int32_t> got = tokens.Read();
    for (int i = 0; i < count && !HasFailure(); ++i) {
      if (draws[i].skipped) {
        EXPECT_TRUE(IsPoison(got[i])) << "row " << i;
        continue;
      }
      const SamplingSettings& s = draws[i].settings;
      const auto sampleable = std::span(draws[i].logits).first(size - padding_ids);
      std::vector<TokenState> counted = draws[i].states;
      for (const int32_t draft : draws[i].drafts) {
        if (draft >= 0) ++counted.at(draft).marks;
      }
      EXPECT_THAT(got[i], testing::AnyOfArray(reference::AcceptableSamples(layout[i], sampleable,
                                                                           counted, draws[i].mask)))
          << "row " << i << " over " << size << " tokens: temperature " << s.temperature
          << ", top_k " << s.top_k << ", top_p " << s.top_p << ", min_p " << s.min_p;
    }
    if (!HasFailure()) {
      EXPECT_EQ(std::memcmp(states.Read().data(), known.data(), states.bytes().size()), 0)
          << "the states changed";
    }
    return got;
  }

  std::vector<int32_t> SampleOften(const Draw& draw, int times, int padding_ids = 0) {
    std::vector<Draw> draws(times, draw);
    for (int i = 0; i < times; ++i) draws[i].position = i;
    return Sample(draws, padding_ids);
  }

  std::set<int> Reachable(const Draw& draw, int padding_ids = 0) {
    const std::vector<int32_t> tokens = SampleOften(draw, 200, padding_ids);
    return {tokens.begin(), tokens.end()};
  }

  int Greedy(const Draw& draw) { return Sample({draw})[0]; }

  Draw RandomDraw(int vocabulary) {
    const auto pick = [&](std::vector<float> of) { return of[random_.Below(std::ssize(of))]; };
    Draw draw{.settings = {.temperature = pick({0, 0.3f, 1, 1, 2.5f}),
                           .top_k = static_cast<int>(pick({0, 0, 1, 40, 3000, 1e6})),
                           .top_p = pick({1, 1, 0.3f, 0.9f, 0.99f}),
                           .min_p = pick({0, 0, 0.001f, 0.1f}),
                           .repetition_penalty = pick({1, 1.3f, 0.8f}),
                           .presence_penalty = pick({0, 1.5f, -0.5f}),
                           .frequency_penalty = pick({0, 0.4f, -0.2f}),
                           .seed = random_.Word()},
              .logits = random_.Floats(vocabulary, 3),
              .position = random_.Below(100000)};
    if (const int sparseness = random_.Below(8); sparseness < 4) {
      draw.mask.assign(MaskWords(vocabulary), ~0u);
      for (uint32_t& word : draw.mask) {
        for (int i = 0; i <= 2 * sparseness; ++i) word &= random_.Word();
      }
      draw.mask[0] |= 1;  // Token 0 is never banned.
    }
    if (random_.Below(2)) return draw;
    draw.banned_marks = random_.Below(8) * TokenState::kBannedFirst;  // Any of the three bans.
    draw.states.resize(vocabulary);
    for (int token = 1; token < vocabulary; token += 1 + random_.Below(4)) {
      const auto flags = static_cast<uint32_t>(random_.Word()) & ~TokenState::kCountMask;
      draw.states[token] = {random_.Below(4) ? 0 : random_.Uniform(-3, 3),
                            flags + random_.Below(3)};
    }
    return draw;
  }

  Random random_;
};

std::vector<float> Logs(std::vector<float> probabilities) {
  for (float& value : probabilities) value = std::log(value);
  return probabilities;
}

TEST_P(SampleTest, LargeBatchesMixGreedyAndOtherRows) {
  std::vector<Draw> draws;
  for (int i = 0; i < 210; ++i) {
    draws.push_back(i % 10 == 0 ? RandomDraw(40000) : Draw{.logits = random_.Floats(40000)});
  }
  draws[1].skipped = true;
  draws[2].logits[39990] = draws[2].logits[1030] = draws[2].logits[6] = 50;
  draws[3].logits[39999] = 50;
  EXPECT_EQ(Sample(draws, 3)[2], 6);
}

TEST_P(SampleTest, EachKindOfRowOverSeveralBlocks) {
  constexpr int kSize = 17000;
  Sample({{.logits = random_.Floats(kSize, 3)},
          {{.temperature = 1, .top_k = 40, .top_p = 0.9f},
           random_.Floats(kSize, 3),
           std::vector<TokenState>(kSize)},
          RandomDraw(kSize)});
}

TEST_P(SampleTest, LargeVocabularyBeyondWhatAGroupOfBlocksHolds) {
  Draw draw{.settings = {.temperature = 1, .top_k = 5, .top_p = 0.9f},
            .logits = random_.Floats(600'000)};
  draw.logits.back() = 40;
  EXPECT_EQ(Sample({draw, RandomDraw(600'000)})[0], 599'999);
}

TEST_P(SampleTest, GreedyTakesTheLowestIdOfTheBest) {
  EXPECT_EQ(Greedy({.logits = {-5}}), 0);
  EXPECT_EQ(Greedy({.logits = {-3, -1, -2, -1}}), 1);
  EXPECT_EQ(Greedy({.logits = {-1, -0.0f, 0}}), 1);
  std::vector<float> logits(5000);
  logits[4999] = logits[2050] = logits[1027] = 1;
  EXPECT_EQ(Greedy({.logits = logits}), 1027);
}

TEST_P(SampleTest, FollowsTheDistribution) {
  constexpr int kDraws = 4000;
  const std::vector<float> logits = Logs({0.05f, 0.4f, 0.01f, 0.24f, 0.1f, 0.2f});
  for (const SamplingSettings& settings : std::vector<SamplingSettings>{
           {.temperature = 1}, {.temperature = 0.5f, .seed = 1}, {.temperature = 3, .top_k = 4}}) {
    const std::vector<int32_t> tokens = SampleOften({settings, logits}, kDraws);
    const std::vector<double> shares = reference::Probabilities({settings}, logits, {});
    for (int token = 0; token < std::ssize(logits); ++token) {
      const double mean = kDraws * shares[token];
      EXPECT_NEAR(std::ranges::count(tokens, token), mean, 4 * std::sqrt(mean))
          << "token " << token << " at temperature " << settings.temperature;
    }
  }
}

TEST_P(SampleTest, EachFilterKeepsWhatItShould) {
  const std::vector<float> logits = Logs({0.1f, 0.4f, 0.05f, 0.3f, 0.15f});
  const auto kept = [&](const SamplingSettings& settings) { return Reachable({settings, logits}); };
  EXPECT_THAT(kept({.temperature = 1}), ElementsAre(0, 1, 2, 3, 4));
  EXPECT_THAT(kept({.temperature = 1, .top_k = 1}), ElementsAre(1));
  EXPECT_THAT(kept({.temperature = 1, .top_k = 3}), ElementsAre(1, 3, 4));
  EXPECT_THAT(kept({.temperature = 1, .top_k = 99}), ElementsAre(0, 1, 2, 3, 4));
  EXPECT_THAT(kept({.temperature = 1, .top_p = 1e-9f}), ElementsAre(1));
  EXPECT_THAT(kept({.temperature = 1, .top_p = 0.69f}), ElementsAre(1, 3));
  EXPECT_THAT(kept({.temperature = 1, .top_p = 0.71f}), ElementsAre(1, 3, 4));
  EXPECT_THAT(kept({.temperature = 1, .min_p = 0.3f}), ElementsAre(1, 3, 4));
  EXPECT_THAT(kept({.temperature = 1, .min_p = 1}), ElementsAre(1));
  // top_p is a share of what top_k kept, and both it and min_p come after the temperature.
  EXPECT_THAT(kept({.temperature = 1, .top_k = 3, .top_p = 0.8f}), ElementsAre(1, 3));
  EXPECT_THAT(kept({.temperature = 0.5f, .top_p = 0.8f}), ElementsAre(1, 3));
  EXPECT_THAT(kept({.temperature = 0.5f, .min_p = 0.3f}), ElementsAre(1, 3));
}

// At a huge temperature the noise alone decides, so its favourite wins exactly when it is kept.
TEST_P(SampleTest, FiltersCutAtTheExactRankDeepInTheVocabulary) {
  constexpr int kSize = 2000;
  Draw draw{{.temperature = 1e30f}, random_.Floats(kSize, 3)};
  const int favourite = Sample({draw})[0];
  const std::vector<float> unmoved = draw.logits;
  const std::vector<int> ranked = reference::TopTokens(unmoved, kSize);
  for (const int better : {1, 40, 1024, kSize - 1}) {
    draw.logits = unmoved;
    std::swap(draw.logits[favourite], draw.logits[ranked[better]]);
    for (const int kept : {better, better + 1}) {
      draw.settings = {.temperature = 1e30f, .top_k = kept};
      EXPECT_EQ(Sample({draw})[0] == favourite, kept > better) << "top_k " << kept;
      draw.settings = {.temperature = 1e30f, .top_p = (kept - 0.5f) / kSize};
      EXPECT_EQ(Sample({draw})[0] == favourite, kept > better) << "top_p keeping " << kept;
    }
  }
}

TEST_P(SampleTest, FiltersKeepTies) {
  const std::vector<float> logits = {1, 0, 2, 1, 1};
  EXPECT_THAT(Reachable({{.temperature = 1, .top_k = 2}, logits}), ElementsAre(0, 2, 3, 4));
  EXPECT_THAT(Reachable({{.temperature = 1, .top_p = 0.5f}, logits}), ElementsAre(0, 2, 3, 4));
  EXPECT_THAT(Reachable({{.temperature = 1, .min_p = 1}, {3, 1, 3}}), ElementsAre(0, 2));
}

TEST_P(SampleTest, TinyAndHugeTemperatures) {
  const std::vector<float> logits = {10, 30, 29.99f, -40};
  for (const float tiny : {1e-40f, 1e-7f, kMinTemperature, 1e-4f}) {
    EXPECT_THAT(Reachable({{.temperature = tiny, .top_p = 0.9f}, logits}), ElementsAre(1)) << tiny;
  }
  for (const float huge : {1e4f, 1e30f}) {
    EXPECT_THAT(Reachable({{.temperature = huge}, logits}), ElementsAre(0, 1, 2, 3)) << huge;
    EXPECT_THAT(Reachable({{.temperature = huge, .top_k = 2}, logits}), ElementsAre(1, 2)) << huge;
  }
}

TEST_P(SampleTest, ALogitThatIsNotFiniteFailsOnlyItsOwnRow) {
  for (const int rows : {4, 210}) {
    for (const float fault : {NAN, INFINITY, -INFINITY}) {
      std::vector<Draw> draws;
      for (int i = 0; i < rows; ++i) {
        draws.push_back(i % 4 < 2 ? Draw{.logits = random_.Floats(20000)} : RandomDraw(20000));
        if (i % 2 == 1) draws[i].logits[i == 1 ? 19999 : random_.Below(20000)] = fault;
      }
      const std::vector<int32_t> tokens = Sample(draws);
      for (int i = 0; i < rows; ++i) EXPECT_EQ(tokens[i] == kNonFiniteLogits, i % 2 == 1) << i;
    }
  }
  EXPECT_EQ(Greedy({.logits = {1, NAN, 2}, .mask = {0b101}}), kNonFiniteLogits);
  EXPECT_EQ(Greedy({.logits = {-3e38f, 3e38f, 2}}), 1);
}

TEST_P(SampleTest, BiasAndPenalties) {
  constexpr uint32_t kInPrompt = TokenState::kInPrompt;
  EXPECT_EQ(Greedy({{}, {4, 3}, {{0, 0}, {1.5f, 0}}}), 1);
  // Repetition divides a positive logit and multiplies a negative one, after the bias.
  EXPECT_EQ(Greedy({{.repetition_penalty = 2}, {4, 3}, {{0, kInPrompt}, {}}}), 1);
  EXPECT_EQ(Greedy({{.repetition_penalty = 2}, {-2, -3}, {{0, 1}, {}}}), 1);
  EXPECT_EQ(Greedy({{.repetition_penalty = 2}, {1, 3}, {{4, 1}, {}}}), 1);
  // The other two count only what was generated: presence once, and frequency each time.
  EXPECT_EQ(Greedy({{.presence_penalty = 2}, {4, 3}, {{0, kInPrompt}, {}}}), 0);
  EXPECT_EQ(Greedy({{.presence_penalty = 2}, {4, 3}, {{0, 1}, {}}}), 1);
  EXPECT_EQ(Greedy({{.presence_penalty = 0.4f}, {4, 3}, {{0, 3}, {}}}), 0);
  EXPECT_EQ(Greedy({{.frequency_penalty = 0.4f}, {4, 3}, {{0, 2}, {}}}), 0);
  EXPECT_EQ(Greedy({{.frequency_penalty = 0.4f}, {4, 3}, {{0, 3}, {}}}), 1);
}

TEST_P(SampleTest, PenaltiesCountTheDraftsBeforeARow) {
  const auto after = [&](const SamplingSettings& settings, std::vector<int32_t> drafts) {
    return Greedy({.settings = settings,
                   .logits = {4, 3, 0},
                   .states = {{0, 1}, {}, {}},
                   .drafts = std::move(drafts)});
  };
  EXPECT_EQ(after({.frequency_penalty = 0.4f}, {0, 2, kNonFiniteLogits}), 0);
  EXPECT_EQ(after({.frequency_penalty = 0.4f}, {0, 2, 0}), 1);
  EXPECT_EQ(after({.presence_penalty = 2}, {2}), 1);
  EXPECT_EQ(after({.presence_penalty = 2}, {1}), 0);
  EXPECT_EQ(after({.repetition_penalty = 2}, {1}), 0);
}

// The whole head has the same logits, and gives the tokens that the reduced one lacks no chance.
TEST_P(SampleTest, AReducedHeadTakesTheNoiseOfItsTokens) {
  constexpr int kWhole = 900, kReduced = 300, kRows = 420, kPitch = 3;
  std::vector<int32_t> ids = random_.Permutation(kWhole);
  ids.resize(kReduced);
  std::vector<Draw> draws;
  std::vector<SampleRow> layout;
  std::vector<float> values;
  for (int row = 0; row < kRows; ++row) {
    Draw draw{{.temperature = row % 4 ? 1.0f : 0, .top_k = row % 3 * 20, .seed = 5},
              std::vector<float>(kWhole, -1e4f)};
    draw.position = row;
    for (const int32_t id : ids) values.push_back(draw.logits[id] = random_.Uniform(-2, 2));
    layout.push_back({draw.settings, 0, row, /*use_state=*/row % 8 == 0});
    draws.push_back(draw);
  }
  const Buffer<float> logits(device(), values);
  const Buffer<SampleRow> rows(device(), layout);
  const Buffer<int32_t> token_ids(device(), ids), tokens(device(), (kRows - 1) * kPitch + 1);
  Must(Execute(
      device(), SampleParams{kRows, kReduced, kReduced, 1, kPitch},
      SampleBuffers{.logits = logits, .rows = rows, .tokens = tokens, .token_ids = token_ids}));
  const std::vector<int32_t> got = tokens.Read(), expected = Sample(draws);
  for (size_t i = 0; i < got.size(); ++i) {
    EXPECT_TRUE(i % kPitch == 0 ? got[i] == expected[i / kPitch] : IsPoison(got[i])) << i;
  }
}

TEST_P(SampleTest, BannedStopsAndPaddingIdsAreNeverSampled) {
  for (const float temperature : {0.0f, 1.0f, 1e30f}) {
    for (const int top_k : {0, 1, 2}) {
      Draw draw{{.temperature = temperature, .top_k = top_k},
                {50, 0, 60, 100, NAN},
                {{100, TokenState::kStop}, {}, {0, TokenState::kStop}, {}, {}}};
      draw.banned_marks = TokenState::kStop;
      EXPECT_THAT(Reachable(draw, /*padding_ids=*/2), ElementsAre(1));
      draw.banned_marks = TokenState::kBanned | TokenState::kBannedFirst;
      EXPECT_THAT(Reachable(draw, /*padding_ids=*/2), testing::Contains(0));
    }
  }
}

TEST_P(SampleTest, AMaskComesBeforeBiasAndFilters) {
  Draw draw{.logits = std::vector<float>(70, 50), .states = std::vector<TokenState>(70)};
  draw.mask = {1u << 31, 1, ~0u << 4};  // 31, 32, 68, 69, and bits past the vocabulary.
  draw.logits[31] = -1, draw.logits[32] = -2, draw.logits[68] = -3, draw.states[5].bias = 100;
  for (const float temperature : {1.0f, 1e30f}) {
    draw.settings = {.temperature = temperature, .top_k = 40};
    EXPECT_THAT(Reachable(draw, /*padding_ids=*/1), ElementsAre(31, 32, 68));
    draw.settings.top_k = 2;
    EXPECT_THAT(Reachable(draw, /*padding_ids=*/1), ElementsAre(31, 32));
  }
  EXPECT_EQ(Greedy({.logits = {1, -3e38f, 2}, .mask = {0b010}}), 1);
}

TEST_P(SampleTest, RandomSettingsMatchTheReference) {
  for (const int vocabulary : {2, 33, 1000, 4099}) {
    std::vector<Draw> draws;
    for (int row = 0; row < 100; ++row) draws.push_back(RandomDraw(vocabulary));
    draws[0].skipped = draws[57].skipped = true;
    Sample(draws, vocabulary / 10);
  }
}

TEST_P(SampleTest, ARowDoesNotDependOnTheRestOfTheBatch) {
  std::vector<Draw> draws;
  for (int row = 0; row < 20; ++row) draws.push_back(RandomDraw(3000));
  const std::vector<int32_t> together = Sample(draws);
  for (size_t row = 0; row < draws.size(); ++row) EXPECT_EQ(Sample({draws[row]})[0], together[row]);
}

TEST_P(SampleTest, SeedsGiveDifferentSequences) {
  const std::vector<float> flat(100);
  EXPECT_NE(SampleOften({{.temperature = 1, .seed = 1}, flat}, 10),
            SampleOften({{.temperature = 1, .seed = 2}, flat}, 10));
}

TEST_P(SampleTest, LargeVocabulary) {
  std::vector<Draw> draws;
  for (int row = 0; row < 12; ++row) draws.push_back(RandomDraw(151936));
  draws.push_back({{.temperature = 1, .top_p = 0.5f}, random_.Floats(151936, 0.01f)});
  draws.push_back({{.temperature = 1, .top_k = 5, .top_p = 0.5f}, std::vector<float>(151936)});
  Sample(draws, /*padding_ids=*/267);
}

NIBBLE_TEST_ON_EVERY_DEVICE(SampleTest);

}  // namespace
}  // namespace nibble::test
