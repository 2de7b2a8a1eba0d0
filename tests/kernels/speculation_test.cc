#include <gmock/gmock.h>

#include <numeric>

#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/devices.h"
#include "tests/kernels/support/random.h"

namespace nibble::test {
namespace {

using testing::ElementsAre;
using Ints = std::vector<int32_t>;

class SpeculationTest : public DeviceTest {
 protected:
  Buffer<int32_t> Of(const Ints& values) { return {device(), values}; }
  Buffer<int32_t> Poison(size_t count) { return {device(), count}; }

  Random random_;
};

template <class T>
auto Field(const std::vector<T>& items, auto member) {
  std::vector<int64_t> values;
  for (const T& item : items) values.push_back(item.*member);
  return values;
}

// Pages have 4 tokens. Row 0 was planned at position 5, but its slot has since accepted two drafts.
// Row 1 has one draft and no slack, and row 2 is padding.
TEST_P(SpeculationTest, RowsMoveByWhatTheirSlotsAccepted) {
  for (const int advance : {1, 0}) {
    const Buffer<PlannedRow> planned(device(), {{1, 5, 3, 0}, {0, 3, 0, 3}, {-1, 0, 0, -1}});
    const auto recent = Of({70, 71}), accepted = Of({2, 2}),
               pages = Of({9, 8, 7, 1, 2, 4, 5, 6, 3});
    const auto ids = Of({-2, 0, 0, 33, 0, 0, 0, 0, 0}), positions = Of(Ints(9)),
               places = Of(Ints(18, -1));
    const Buffer<AttentionRow> rows(device(), {{0, 3, 5, 0},
                                               {3, 2, 3, 3},
                                               {6, 0, 0, 0},  // Group 0
                                               {0, 3, 5, 4},
                                               {3, 2, 3, 7},
                                               {6, 0, 0, 0}});
    std::vector<SampleRow> given(9, {.slot = -1});
    for (int i = 0; i < 5; ++i) {
      given[i] = {
          .slot = i < 3, .banned_marks = TokenState::kStop, .mask = i, .first_stop_position = 9};
    }
    const Buffer<SampleRow> samples(device(), given), draft_samples(device(), 6);
    const auto draft_ids = Poison(6), draft_positions = Poison(6), draft_places = Poison(12);
    const Buffer<AttentionRow> draft_rows(device(), 12);
    for (int time = 0; time < 2; ++time) {
      Must(Execute(
          device(), PlaceRowsParams{9, 3, 3, 3, 2, 4, 2, 2, advance},
          PlaceRowsBuffers{planned,
                           recent,
                           accepted,
                           pages,
                           ids,
                           positions,
                           places,
                           rows,
                           samples,
                           {draft_ids, draft_positions, draft_places, draft_rows, draft_samples}}));
    }

    EXPECT_THAT(ids.Read(), ElementsAre(71, 0, 0, 33, 0, 0, 0, 0, 0));
    EXPECT_THAT(positions.Read(), ElementsAre(7, 8, 9, 3, 4, 0, 0, 0, 0));
    EXPECT_THAT(places.Read(), ElementsAre(35, 28, 29, 7, 8, -1, -1, -1, -1,  // Group 0
                                           19, 20, 21, 27, 12, -1, -1, -1, -1));
    EXPECT_THAT(Field(rows.Read(), &AttentionRow::first_position), ElementsAre(7, 3, 0, 7, 3, 0));
    EXPECT_THAT(Field(samples.Read(), &SampleRow::position),
                ElementsAre(8, 9, 10, 4, 5, 0, 0, 0, 0));
    constexpr int kStop = TokenState::kStop;
    EXPECT_THAT(Field(samples.Read(), &SampleRow::banned_marks),
                ElementsAre(kStop, 0, 0, kStop, kStop, 0, 0, 0, 0));

    EXPECT_THAT(draft_ids.Read(), ElementsAre(-1, -4, -7, -2, -5, -8));
    EXPECT_THAT(draft_positions.Read(), ElementsAre(6, 2, 0, 6 + advance, 0, 0));
    EXPECT_THAT(draft_places.Read(), ElementsAre(-1, -1, -1, -1, -1, -1, advance ? 35 : -1, -1, -1,
                                                 advance ? 19 : -1, -1, -1));
    EXPECT_THAT(Field(draft_rows.Read(), &AttentionRow::tokens),
                ElementsAre(1, 1, 0, 1, 1, 0, 1, 0, 0, 1, 0, 0));
    EXPECT_THAT(Field(draft_rows.Read(), &AttentionRow::first_page),
                ElementsAre(0, 3, 0, 4, 7, 0, 0, 3, 0, 4, 7, 0));
    EXPECT_THAT(Field(draft_samples.Read(), &SampleRow::slot), ElementsAre(1, 0, -1, 1, -1, -1));
    EXPECT_THAT(Field(draft_samples.Read(), &SampleRow::position), ElementsAre(8, 4, 0, 9, 5, 0));
    EXPECT_THAT(Field(draft_samples.Read(), &SampleRow::mask), testing::Each(-1));
  }
}

TEST_P(SpeculationTest, KeepsTheSamplesThatFollowRightDrafts) {
  constexpr int kVocabulary = 10, kFailed = kNonFiniteLogits;
  struct Row {
    Ints drafts, samples;
    int sampled, kept;
  };
  const std::vector<Row> cases = {{{1, 1, 3}, {1, 1, 3, 4}, 4, 4},
                                  {{2, 2, 3}, {1, 2, 3, 4}, 4, 1},
                                  {{1, 5, 3}, {1, 2, 3, 4}, 4, 2},
                                  {{1, 2, 3}, {1, 2, 3, 4}, 3, 3},
                                  {{1, 2, 3}, {1, 2, 3, 4}, 0, 0},
                                  {{1, 2, kFailed}, {1, 2, kFailed, 4}, 4, 2},
                                  {{kFailed, 2, 3}, {kFailed, 2, 3, 4}, 4, 1}};
  const int count = std::ssize(cases);
  for (const bool use_state : {false, true}) {
    std::vector<SampleRow> layout;
    Ints sampled, inputs;
    for (int row = 0; row < count; ++row) {
      for (int j = 0; j < 4; ++j) {
        layout.push_back(
            {.slot = j < cases[row].sampled ? count - 1 - row : -1, .use_state = use_state});
        sampled.push_back(cases[row].samples[j]);
        inputs.push_back(j == 0 ? 9 : cases[row].drafts[j - 1]);
      }
    }
    const Buffer<SampleRow> samples(device(), layout);
    const Buffer<TokenState> states(device(), std::vector<TokenState>(count * kVocabulary));
    const auto tokens = Of(sampled), ids = Of(inputs), recent = Of(Ints(count, 8)),
               accepted = Of(Ints(count, 8));
    const auto kept = Poison(count), last = Poison(count);
    Must(Execute(device(), AcceptParams{count, 4, count, kVocabulary},
                 AcceptBuffers{samples, tokens, ids, {}, states, recent, accepted, kept, last}));

    std::vector<int64_t> counts(count * kVocabulary);
    for (int row = 0; row < count; ++row) {
      SCOPED_TRACE(row);
      const int slot = count - 1 - row, wanted = cases[row].kept;
      EXPECT_EQ(kept.Read()[row], wanted);
      EXPECT_EQ(last.Read()[row], wanted > 0 ? 4 * row + wanted - 1 : -1);
      EXPECT_EQ(accepted.Read()[slot], wanted > 0 ? wanted - 1 : 8);
      EXPECT_EQ(recent.Read()[slot], wanted > 0 ? std::max(cases[row].samples[wanted - 1], 0) : 8);
      for (int j = 0; use_state && j < wanted && cases[row].samples[j] >= 0; ++j) {
        ++counts[slot * kVocabulary + cases[row].samples[j]];
      }
    }
    EXPECT_EQ(Field(states.Read(), &TokenState::marks), counts);
  }
}

TEST_P(SpeculationTest, ForcesAMeanWhateverTheDrafts) {
  constexpr int kRows = 4000;
  std::vector<SampleRow> layout;
  for (int i = 0; i < 4 * kRows; ++i) layout.push_back({.slot = i / 4, .position = i % 50});
  const Buffer<SampleRow> samples(device(), layout);
  const Buffer<TokenState> states(device(), 2 * kRows);
  const auto tokens = Of(Ints(4 * kRows, 1)), ids = Of(Ints(4 * kRows)), recent = Poison(kRows),
             accepted = Poison(kRows), kept = Poison(kRows), last = Poison(kRows);
  for (const float mean : {1.0f, 2.3f, 3.0f, 9.0f}) {
    Must(Execute(device(), AcceptParams{kRows, 4, kRows, 2, mean},
                 AcceptBuffers{samples, tokens, ids, {}, states, recent, accepted, kept, last}));
    const Ints counts = kept.Read();
    EXPECT_NEAR(std::accumulate(counts.begin(), counts.end(), 0.0) / kRows, std::min(mean, 4.0f),
                mean == 2.3f ? 0.03 : 1e-9);
  }
}

TEST_P(SpeculationTest, CopiesRowsBetweenPitches) {
  for (const int columns : {5, 16}) {
    const int x_pitch = 2 * columns, y_pitch = 3 * columns;
    const std::vector<Bf16> values = random_.Bf16s(4 * x_pitch);
    for (const bool indexed : {false, true}) {
      const Buffer<Bf16> x(device(), values), y(device(), 3 * y_pitch);
      const auto sources = Of({3, -1, 0}), targets = Of({1, 0, 2});
      CopyRowsBuffers buffers{x, y.span().subspan(columns)};
      if (indexed) buffers.sources = sources, buffers.targets = targets;
      Must(Execute(device(), CopyRowsParams{3, columns, x_pitch, y_pitch}, buffers));
      const Ints source_of = indexed ? Ints{-1, 3, 0} : Ints{0, 1, 2};
      const std::vector<Bf16> got = y.Read();
      for (int i = 0; i < 3 * y_pitch; ++i) {
        const int source = source_of[i / y_pitch];
        const bool copied = source >= 0 && i % y_pitch / columns == 1;
        EXPECT_TRUE(copied ? got[i].bits == values[source * x_pitch + i % columns].bits
                           : IsPoison(got[i]))
            << i;
      }
    }
  }
}

class LookupTest : public SpeculationTest {
 protected:
  // The drafts of a step with a row for each sequence, and a padding row. Pages are shuffled, and
  // those before the window do not exist.
  std::vector<Ints> Drafts(const std::vector<Ints>& sequences, int width, int window = 0) {
    constexpr int kPage = 16;
    int page_count = 0;
    for (const Ints& sequence : sequences) page_count += sequence.size() / kPage + 1;
    Ints table = random_.Permutation(page_count), known, where, firsts;
    std::vector<AttentionRow> layout;
    int first_page = 0;
    for (const Ints& sequence : sequences) {
      const int last = std::ssize(sequence) - 1;
      const int released = window > 0 ? std::max(last - window + 1, 0) / kPage : 0;
      std::fill_n(&table[first_page], released, -1000);
      for (int position = 0; position <= last; ++position) {
        const bool stored = position >= released * kPage && position < last;
        known.push_back(sequence[position]);
        where.push_back(stored ? table[first_page + position / kPage] * kPage + position % kPage
                               : -1);
      }
      layout.push_back({static_cast<int>(firsts.size()), width, last, first_page});
      firsts.push_back(sequence.back());
      firsts.resize(layout.size() * width, -7);
      first_page += sequence.size() / kPage + 1;
    }
    layout.push_back({static_cast<int>(firsts.size())});
    firsts.resize(layout.size() * width, -7);
    const int count = std::ssize(layout);
    const Buffer<AttentionRow> rows(device(), layout);
    const auto history = Poison(page_count * kPage), guesses = Poison(count);
    const auto tokens = Of(known), places = Of(where), pages = Of(table), ids = Of(firsts);
    Must(Execute(device(), RememberTokensParams{static_cast<int>(known.size())},
                 RememberTokensBuffers{tokens, places, history}));
    Must(Execute(device(), LookupParams{count, width, kPage, window},
                 LookupBuffers{rows, pages, history, ids, guesses}));

    const Ints all = ids.Read(), guessed = guesses.Read();
    EXPECT_EQ(Ints(all.end() - width, all.end()), Ints(width, -7));
    std::vector<Ints> drafts;
    for (int row = 0; row + 1 < count; ++row) {
      drafts.emplace_back(&all[row * width + 1], &all[row * width] + width);
      if (width == 1) drafts.back() = {guessed[row]};
      EXPECT_EQ(drafts.back()[0], guessed[row]);
    }
    return drafts;
  }
};

TEST_P(LookupTest, CopiesWhatFollowedTheLongestAndLatestMatch) {
  EXPECT_THAT(
      Drafts({{1, 2, 3, 4, 5, 6, 9, 2, 7, 8, 1, 2},  // The longer match wins,
              {2, 3, 4, 5, 2, 6, 7, 8, 9, 2},        // and then the later.
              {7, 1, 2, 1},                          // Drafts go on with themselves.
              {4, 5, 6},
              {6}},
             4),
      ElementsAre(Ints{3, 4, 5}, Ints{6, 7, 8}, Ints{2, 1, 2}, Ints{6, 6, 6}, Ints{6, 6, 6}));
  EXPECT_THAT(Drafts({{1, 2, 3, 1}}, 1), ElementsAre(Ints{2}));
  EXPECT_THAT(Drafts({{1, 2, 3, 1}}, 2, /*window=*/4), ElementsAre(Ints{2}));
  EXPECT_THAT(Drafts({{1, 2, 3, 1}}, 2, /*window=*/3), ElementsAre(Ints{1}));
}

TEST_P(LookupTest, LargeSequencesMatchAPlainSearch) {
  std::vector<Ints> sequences;
  for (const int length : {17, 64, 65, 300, 4097, 16390, 40000}) {
    for (const int kinds : {2, 50}) {
      Ints& sequence = sequences.emplace_back(length);
      for (int32_t& token : sequence) token = random_.Below(kinds);
    }
  }
  for (const int window : {0, 41}) {
    std::vector<Ints> expected;
    for (Ints sequence : sequences) {
      if (window > 0 && sequence.size() > window)
        sequence.erase(sequence.begin(), sequence.end() - window);
      int distance = 1;
      for (int length = 1; length <= kLongestMatch && length < sequence.size(); ++length) {
        const auto found = std::search(sequence.rbegin() + 1, sequence.rend(), sequence.rbegin(),
                                       sequence.rbegin() + length);
        if (found != sequence.rend()) distance = found - sequence.rbegin();
      }
      for (int j = 0; j < kMaxDrafts; ++j) sequence.push_back(sequence[sequence.size() - distance]);
      expected.emplace_back(sequence.end() - kMaxDrafts, sequence.end());
    }
    EXPECT_EQ(Drafts(sequences, 1 + kMaxDrafts, window), expected) << "window " << window;
  }
}

NIBBLE_TEST_ON_EVERY_DEVICE(SpeculationTest);
NIBBLE_TEST_ON_EVERY_DEVICE(LookupTest);

}  // namespace
}  // namespace nibble::test
