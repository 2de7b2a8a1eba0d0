#include <deque>

#include "tests/kernels/support/attention_step.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"

namespace nibble::test {
namespace {

struct Part {
  int first_position, tokens;
};
constexpr int kPadding = -1;

class AttentionTest : public DeviceTest {
 protected:
  using Edit = void (*)(const AttentionHeads&, Sequence&);

  // One step: a decode row at each of `positions`, then a prefill row for each part. With a
  // width, the parts are decode rows too.
  void Check(const AttentionHeads& heads, const std::vector<int>& positions,
             const std::vector<Part>& parts, Edit edit = nullptr) {
    std::deque<Sequence> sequences;
    std::vector<Chunk> chunks;
    const auto add = [&](int first_position, int tokens) {
      if (first_position == kPadding) return chunks.push_back({});
      Sequence& sequence = sequences.emplace_back(heads, first_position + tokens, random_);
      if (edit != nullptr) edit(heads, sequence);
      chunks.push_back({&sequence, first_position, tokens});
    };
    for (const int position : positions) add(position, 1);
    for (const Part& part : parts) add(part.first_position, part.tokens);

    const auto outputs =
        RunAttention(device(), heads, chunks, heads.width > 1 ? chunks.size() : positions.size());
    for (size_t row = 0; row < chunks.size(); ++row) {
      EXPECT_TRUE(Matches(outputs[row], ExpectedAttention(heads, chunks[row]), heads.head_dim))
          << heads.kv_heads << " KV heads x " << heads.group << " x " << heads.head_dim
          << ", window " << heads.window << (row < positions.size() ? ", decode" : ", prefill")
          << " row " << row << " of " << chunks[row].tokens << " tokens from position "
          << chunks[row].first_position << "; indices are [token * query heads + head][element]";
    }
  }

  Random random_;
};

TEST_P(AttentionTest, DecodeAroundPageEdges) {
  Check({2, 4, 64}, {0}, {});
  Check({2, 4, 64}, {0, 1, 14, 15, 16, 17, 63, 64, 65, 127, 128, 255, 256, 511, 512}, {});
}

TEST_P(AttentionTest, PrefillAroundPageEdges) {
  for (const int tokens : {1, 2, 15, 16, 17, 64, 65, 130}) Check({2, 3, 64}, {}, {{0, tokens}});
  Check({2, 3, 64}, {}, {{1, 1}, {63, 1}, {64, 1}, {15, 2}, {60, 70}, {128, 64}, {500, 30}});
}

TEST_P(AttentionTest, HeadSizes) {
  for (const int head_dim : {8, 16, 24, 64, 80, 96, 128, 136, 256, 264, 320, 512}) {
    Check({2, 2, head_dim}, {3, 70, 300}, {{0, 37}, {90, 45}});
  }
}

// A step for each padded head size, small enough for compute-sanitizer. The contexts have several
// splits, and take the rings of stages past their first round.
TEST_P(AttentionTest, EachKernel) {
  for (const int head_dim : {24, 128, 256, 320}) {
    Check({1, 3, head_dim}, {3, 600}, {{400, 20}});
    Check({1, 6, head_dim, 0, /*width=*/4}, {3}, {{446, 4}});
  }
}

// The rows lie across the edges of pages, of a warp's keys and of splits.
TEST_P(AttentionTest, RowsWithDrafts) {
  for (const bool two_way : {false, true}) {
    for (const int window : {0, 3, 70}) {
      for (const auto& [group, head_dim, width] :
           {std::tuple{4, 128, 4}, {6, 256, 8}, {1, 64, 16}, {20, 24, 3}, {3, 320, 2}}) {
        Check({2, group, head_dim, window, width, two_way}, {7, kPadding},
              {{0, width},
               {15, 2},
               {63, width},
               {128 - width, width},
               {132, width},
               {511, width},
               {700, width - 1}});
      }
    }
  }
}

TEST_P(AttentionTest, LargeStepsWithDrafts) {
  Check({8, 4, 128, 0, 4}, {}, {{4094, 4}});
  Check({4, 6, 256, 0, 8}, {}, {{2045, 8}, {600, 3}});
  Check({8, 4, 128, 0, 4}, {}, std::vector<Part>(40, {318, 4}));
}

TEST_P(AttentionTest, DraftsGetTheBitsOfRowsOfTheirOwn) {
  if (GetParam() == "cuda" || !CardOf(GetParam()).empty())
    GTEST_SKIP() << "it is not deterministic";
  for (const AttentionHeads heads : {AttentionHeads{2, 4, 128}, {1, 6, 256, 322}}) {
    const Sequence sequence(heads, 645, random_);
    AttentionHeads wide = heads;
    wide.width = 8;
    const std::vector<Bf16> together = RunAttention(device(), wide, {{&sequence, 637, 8}}, 1)[0];
    std::vector<Bf16> apart;
    for (int position = 637; position < 645; ++position) {
      const auto outputs = RunAttention(device(), heads, {{&sequence, position, 1}}, 1);
      apart.insert(apart.end(), outputs[0].begin(), outputs[0].end());
    }
    EXPECT_TRUE(SameBits(together, apart, heads.head_dim));
  }
}

TEST_P(AttentionTest, GroupSizes) {
  for (const int group : {1, 3, 4, 7, 8, 9, 20, 100}) {
    Check({group < 20 ? 3 : 1, group, group % 2 ? 64 : 128}, {5, 200}, {{0, 19}, {70, 5}});
  }
}

TEST_P(AttentionTest, Windows) {
  for (const int window : {1, 2, 16, 33, 64, 100, 5000}) {
    Check({2, 3, 16, window}, {0, 15, 32, 33, 99, 100, 163, 540}, {{0, 150}, {500, 80}, {77, 1}});
  }
}

// The windows begin at, just before and just after the edges of pages of 16 and of 64.
TEST_P(AttentionTest, PagesBeforeTheWindowAreNotRead) {
  Check({2, 2, 64, 65}, {127, 128, 129, 143, 144, 191, 192, 575, 576, 1100},
        {{127, 2}, {128, 70}, {129, 1}, {191, 130}, {576, 3}, {1100, 20}});
}

TEST_P(AttentionTest, WideHeadsWithWindows) {
  for (const int head_dim : {256, 320, 512}) {
    Check({1, 8, head_dim, 40}, {0, 39, 40, 103, 200}, {{0, 45}, {150, 9}});
    Check({2, 1, head_dim, 100}, {99, 530}, {{120, 70}});
  }
}

TEST_P(AttentionTest, LargeContextsOfWideHeads) {
  Check({2, 8, 512}, {2100, 64}, {{700, 3}, {0, 33}});
  Check({1, 16, 512, 1024}, {1500}, {{1200, 2}});
}

TEST_P(AttentionTest, PaddingRowsAreNotWritten) {
  Check({2, 4, 64}, {kPadding}, {});
  Check({2, 4, 64}, {40, 300, kPadding, kPadding}, {});
  Check({2, 4, 64}, {kPadding, 9, kPadding, 70},
        {{kPadding}, {5, 20}, {kPadding}, {0, 3}, {kPadding}});
}

// Each row sees keys that the same step appended.
TEST_P(AttentionTest, ChainedDecodeRows) {
  for (const AttentionHeads heads : {AttentionHeads{2, 4, 128}, {1, 3, 64, 70}}) {
    const Sequence a(heads, 70, random_), b(heads, 530, random_), prompt(heads, 20, random_);
    std::vector<Chunk> chunks;
    for (int position = 1; position < 70; ++position) chunks.push_back({&a, position, 1});
    for (int position = 500; position < 530; ++position) chunks.push_back({&b, position, 1});
    const auto decode_rows = static_cast<int>(chunks.size());
    chunks.push_back({&prompt, 0, 20});

    const auto outputs = RunAttention(device(), heads, chunks, decode_rows);
    for (size_t row = 0; row < chunks.size(); ++row) {
      EXPECT_TRUE(Matches(outputs[row], ExpectedAttention(heads, chunks[row]), heads.head_dim))
          << "window " << heads.window << ", row " << row;
    }
  }
}

TEST_P(AttentionTest, ManyRows) {
  std::vector<int> positions;
  std::vector<Part> parts;
  for (int row = 0; row < 150; ++row) positions.push_back(random_.Below(150));
  for (int row = 0; row < 40; ++row) parts.push_back({random_.Below(70), 1 + random_.Below(9)});
  Check({2, 2, 16}, positions, parts);
}

// Exponentials overflow or vanish unless the maximum is taken out first.
TEST_P(AttentionTest, ScoresFarApart) {
  Check({1, 4, 64}, {2, 600}, {{0, 40}, {550, 20}}, [](const AttentionHeads&, Sequence& sequence) {
    for (Bf16& value : sequence.q) value = ToBf16(ToFloat(value) * 64);
  });
}

// All keys weigh the same and each value marks its position, so that the output counts the keys.
// Among random ones, a single key that is dropped or taken twice would seldom show.
TEST_P(AttentionTest, EveryKeyCountsOnce) {
  const Edit count_keys = [](const AttentionHeads& heads, Sequence& sequence) {
    sequence.q.assign(sequence.q.size(), ToBf16(0));
    for (size_t i = 0; i < sequence.v.size(); ++i) {
      sequence.v[i] = ToBf16(i / heads.head_dim % heads.head_dim == i % heads.head_dim);
    }
  };
  for (const int window : {0, 700}) {
    Check({1, 2, 128, window}, {699, 700, 1023, 1024, 1500}, {{1015, 20}}, count_keys);
    for (const bool two_way : {false, true})
      Check({1, 2, 128, window, 8, two_way}, {}, {{697, 8}, {1020, 7}}, count_keys);
  }
}

TEST_P(AttentionTest, LargeUnevenContexts) {
  Check({2, 4, 128}, {4500, 3, 1024, 2047}, {{3000, 20}, {0, 5}});
  Check({1, 7, 80}, {9000}, {});
  Check({1, 2, 256, 1500}, {4100, 1499, 1500}, {{2500, 40}});
  Check({8, 4, 128}, {600, 129, 1}, {});
}

TEST_P(AttentionTest, LargePrompts) {
  Check({1, 3, 64}, {}, {{0, 1100}});
  Check({2, 1, 128, 300}, {17}, {{0, 700}, {300, 300}});
}

TEST_P(AttentionTest, LargeBenchmarkShapes) {
  Check({8, 4, 128}, {16400}, {{1990, 58}});
  Check({4, 8, 128}, {16400, 4200}, {{0, 128}});
  Check({4, 8, 128}, std::vector<int>(128, 600), {});
}

NIBBLE_TEST_ON_EVERY_DEVICE(AttentionTest);

}  // namespace
}  // namespace nibble::test
