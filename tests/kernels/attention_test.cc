#include <algorithm>
#include <cmath>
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

// The same heads with an FP8 cache. No two scales are alike, and none is a power of two.
AttentionHeads Fp8(AttentionHeads heads, bool scaled = true) {
  heads.format = KvFormat::kFp8;
  for (int i = 0; scaled && i < 2 * heads.kv_heads; ++i) {
    heads.scales.push_back(0.011f + 0.0173f * static_cast<float>(i));
  }
  return heads;
}

// The same heads with sinks, which range from those that take nothing to one that takes all.
AttentionHeads WithSinks(AttentionHeads heads) {
  for (int i = 0; i < heads.kv_heads * heads.group; ++i) {
    heads.sinks.push_back(i == 1 ? 200 : i == 2 ? -200 : static_cast<float>(i * 5 % 11 - 2));
  }
  return heads;
}

void Multiply(std::vector<Bf16>& values, float factor) {
  for (Bf16& value : values) value = ToBf16(ToFloat(value) * factor);
}

std::string Describe(const AttentionHeads& heads) {
  return absl::StrCat(heads.kv_heads, " KV heads x ", heads.group, " x ", heads.head_dim,
                      ", window ", heads.window, heads.format == KvFormat::kFp8 ? ", FP8" : "",
                      heads.scales.empty() ? "" : " with scales",
                      heads.sinks.empty() ? "" : ", sinks");
}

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
          << Describe(heads) << (row < positions.size() ? ", decode" : ", prefill") << " row "
          << row << " of " << chunks[row].tokens << " tokens from position "
          << chunks[row].first_position << "; indices are [token * query heads + head][element]";
    }
  }

  // One step: a decode row, and a prefill row of `tokens`, that each end a context of `length`.
  // The reference is slow, so it judges a sample of the queries, with the first and the last.
  void CheckLong(const AttentionHeads& heads, int length, int tokens, Edit edit = nullptr) {
    Sequence sequence(heads, length, tokens, random_);
    if (edit != nullptr) edit(heads, sequence);
    const std::vector<Chunk> chunks = {{&sequence, length - 1, 1},
                                       {&sequence, length - tokens, tokens}};
    const auto outputs = RunAttention(device(), heads, chunks, /*decode_rows=*/1);

    const int keys = heads.window > 0 ? heads.window : length;
    const int samples = std::max(6, (1 << 27) / keys / heads.head_dim);
    for (size_t row = 0; row < chunks.size(); ++row) {
      const std::vector<Bf16>& all = outputs[row];
      EXPECT_TRUE(std::ranges::all_of(all, [](Bf16 y) { return std::isfinite(ToFloat(y)); }));
      const int count = static_cast<int>(all.size()) / heads.head_dim;
      std::vector<int> queries = random_.Permutation(count);
      queries.resize(std::min(count, samples - 2));
      queries.insert(queries.end(), {0, count - 1});
      std::vector<Bf16> sample;
      for (const int query : queries) {
        const auto head = std::span(all).subspan(query * heads.head_dim, heads.head_dim);
        sample.insert(sample.end(), head.begin(), head.end());
      }
      EXPECT_TRUE(Matches(sample, ExpectedAttention(heads, chunks[row], queries), heads.head_dim))
          << Describe(heads) << (row == 0 ? ", decode" : ", prefill") << "; the rows are queries "
          << testing::PrintToString(queries);
    }
  }

  static bool IsOnGpu() { return GetParam().starts_with("cuda"); }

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
  for (const int head_dim : {32, 128, 256, 320}) {
    Check(Fp8({1, 3, head_dim}), {3, 600}, {{400, 20}});
    Check(Fp8({1, 6, head_dim, 0, /*width=*/4}), {3}, {{446, 4}});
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
  for (const AttentionHeads& heads :
       {AttentionHeads{2, 4, 128}, {1, 6, 256, 322}, Fp8({2, 4, 128}), Fp8({1, 6, 256, 322})}) {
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

// A row of 3,000 positions has several splits, and must count its sink once.
TEST_P(AttentionTest, Sinks) {
  for (const AttentionHeads& heads : {AttentionHeads{2, 8, 64},
                                      {2, 8, 64, /*window=*/128},
                                      {1, 4, 128},
                                      {1, 4, 256},
                                      {1, 4, 512}}) {
    Check(WithSinks(heads), {0, 70, 3000}, {{0, 20}, {250, 9}});
    Check(WithSinks(Fp8(heads)), {0, 700}, {{120, 20}});
  }
  Check(WithSinks({2, 8, 64, /*window=*/0, /*width=*/4}), {}, {{0, 4}, {1500, 3}});
}

TEST_P(AttentionTest, LargeContextOfGptOss) {
  for (const int window : {0, 128}) CheckLong(WithSinks({8, 8, 64, window}), 20000, 130);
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
  for (const AttentionHeads& heads :
       {AttentionHeads{2, 4, 128}, {1, 3, 64, 70}, Fp8({2, 2, 128}), Fp8({1, 3, 64, 70})}) {
    const Sequence a(heads, 70, random_), b(heads, 530, random_), prompt(heads, 20, random_);
    std::vector<Chunk> chunks;
    for (int position = 1; position < 70; ++position) chunks.push_back({&a, position, 1});
    for (int position = 500; position < 530; ++position) chunks.push_back({&b, position, 1});
    const auto decode_rows = static_cast<int>(chunks.size());
    chunks.push_back({&prompt, 0, 20});

    const auto outputs = RunAttention(device(), heads, chunks, decode_rows);
    for (size_t row = 0; row < chunks.size(); ++row) {
      EXPECT_TRUE(Matches(outputs[row], ExpectedAttention(heads, chunks[row]), heads.head_dim))
          << Describe(heads) << ", row " << row;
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
  Check({1, 4, 64}, {2, 600}, {{0, 40}, {550, 20}},
        [](const AttentionHeads&, Sequence& sequence) { Multiply(sequence.q, 64); });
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
    Check(Fp8({1, 2, 128, window}), {699, 700, 1023, 1024, 1500}, {{1015, 20}}, count_keys);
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

// The shapes of Qwen3.5's and Gemma 4's full layers. The prefill rows fill several tiles.
TEST_P(AttentionTest, LargeContextsOfQwen) {
  if (!IsOnGpu()) GTEST_SKIP() << "it takes a CPU minutes";
  CheckLong({4, 6, 256}, 65'536, 300);
  CheckLong({2, 8, 256}, 65'501, 400);
}

TEST_P(AttentionTest, LargeContextOfDenseGemma) {
  if (!IsOnGpu()) GTEST_SKIP() << "it takes a CPU minutes";
  CheckLong({4, 8, 512}, 65'536, 300);
}

TEST_P(AttentionTest, LargeContextOfGemmasMixture) {
  if (!IsOnGpu()) GTEST_SKIP() << "it takes a CPU minutes";
  CheckLong({2, 8, 512}, 65'501, 400);
}

TEST_P(AttentionTest, LargeWindowsOfGemma) {
  if (!IsOnGpu() && GetParam() != "cpu") GTEST_SKIP() << "one instruction set is enough";
  CheckLong({16, 2, 256, 1024}, 4096, 300);
  CheckLong({8, 2, 256, 1024}, 1500, IsOnGpu() ? 1500 : 300);
}

TEST_P(AttentionTest, Fp8HeadSizes) {
  for (const int head_dim : {16, 32, 48, 64, 80, 96, 128, 144, 256, 272, 320, 512}) {
    Check(Fp8({2, 2, head_dim}, /*scaled=*/head_dim % 96 != 0), {3, 70, 300}, {{0, 37}, {90, 45}});
  }
}

TEST_P(AttentionTest, Fp8AroundPageEdges) {
  for (const bool scaled : {false, true}) {
    Check(Fp8({3, 2, 64}, scaled), {0, 15, 16, kPadding, 63, 64, 65, 511, 512, 1300},
          {{0, 130}, {63, 1}, {kPadding}, {15, 2}, {500, 30}});
  }
}

TEST_P(AttentionTest, Fp8GroupSizes) {
  for (const int group : {1, 7, 9, 20}) Check(Fp8({2, group, 128}), {5, 200}, {{0, 19}, {70, 5}});
}

// On an H100, over 528 pairs of a row and a KV head take a kernel of their own.
TEST_P(AttentionTest, Fp8Crowd) {
  std::vector<int> positions(64, 2);
  positions.insert(positions.end(), {kPadding, 0, 130, 400});
  Check(Fp8({8, 3, 128}), positions, {});
}

TEST_P(AttentionTest, LargeFp8Crowds) {
  if (!IsOnGpu()) GTEST_SKIP() << "a CPU takes each row by itself";
  std::vector<int> positions;
  for (int row = 0; row < 140; ++row) positions.push_back(row == 5 ? 3000 : 37 * row % 700);
  Check(Fp8({8, 4, 128}), positions, {{70, 20}});
  Check(WithSinks(Fp8({4, 8, 96, /*window=*/100})), positions, {});
  Check(Fp8({4, 9, 128}), positions, {});
}

TEST_P(AttentionTest, Fp8Windows) {
  for (const auto& [head_dim, window] :
       {std::pair{16, 1}, {64, 65}, {128, 33}, {256, 100}, {512, 40}}) {
    Check(Fp8({2, 2, head_dim, window}), {0, 32, 99, 100, 128, 540}, {{0, 70}, {576, 20}});
  }
}

TEST_P(AttentionTest, Fp8RowsWithDrafts) {
  for (const auto& [window, two_way] : {std::pair{0, false}, {70, false}, {0, true}, {3, true}}) {
    for (const auto& [group, head_dim, width] :
         {std::tuple{4, 128, 4}, {6, 256, 8}, {1, 64, 16}, {2, 512, 2}}) {
      Check(Fp8({2, group, head_dim, window, width, two_way}), {7, kPadding},
            {{0, width}, {63, width}, {511, width - 1}});
    }
  }
}

// In both cases the queries make up for the keys' size, so that the scores stay as they were.
TEST_P(AttentionTest, Fp8SaturatesAndHasSubnormals) {
  const Edit enlarge = [](const AttentionHeads&, Sequence& sequence) {
    Multiply(sequence.q, 0x1p-8f);
    Multiply(sequence.k, 0x1p8f);
    Multiply(sequence.v, 0x1p8f);
    sequence.k[1] = sequence.v[2] = ToBf16(-1e30f);
  };
  const Edit shrink = [](const AttentionHeads&, Sequence& sequence) {
    Multiply(sequence.q, 0x1p8f);
    Multiply(sequence.k, 0x1p-8f);
    Multiply(sequence.v, 0x1p-8f);
  };
  for (const int head_dim : {64, 128, 256, 512}) {
    AttentionHeads heads = Fp8({2, 2, head_dim}, /*scaled=*/false);
    if (head_dim > 128) heads.scales = {0.7f, 1.3f, 1.1f, 0.45f};
    for (const Edit edit : {enlarge, shrink}) Check(heads, {0, 1, 200}, {{0, 20}, {150, 9}}, edit);
  }
}

TEST_P(AttentionTest, LargeFp8Prompts) {
  if (!IsOnGpu() && GetParam() != "cpu") GTEST_SKIP() << "one instruction set is enough";
  CheckLong(Fp8({8, 4, 128}), 2048, IsOnGpu() ? 2048 : 40);
  if (!IsOnGpu()) return;
  CheckLong(Fp8({4, 6, 256}), 4100, 300);
  CheckLong(Fp8({2, 8, 512}), 4100, 300);
  CheckLong(Fp8({8, 2, 256, 1024}), 4100, 300);
}

// Llama 3.1's whole context, where sums in FP8's own precision are known to fail.
class LongFp8Test : public AttentionTest {
 protected:
  static constexpr int kLength = 131'072;

  void CheckWith(Edit edit) {
    if (!IsOnGpu() && GetParam() != "cpu") GTEST_SKIP() << "one instruction set is enough";
    CheckLong(Fp8({1, 4, 128}), kLength, 5, edit);
    if (IsOnGpu() || edit == nullptr) CheckLong(Fp8({1, 6, 256}), kLength, 3, edit);
  }
};

TEST_P(LongFp8Test, LargeContext) { CheckWith(nullptr); }

// One early key weighs 2^15 times as much as each of the others, which together outweigh it. All
// values are positive, so a sum that drops the low bits of its terms comes out too small.
TEST_P(LongFp8Test, LargeContextAfterANeedle) {
  CheckWith([](const AttentionHeads& heads, Sequence& sequence) {
    const size_t dim = heads.head_dim;
    const Bf16 query = ToBf16(std::log(0x1p15f) * std::sqrt(static_cast<float>(dim)));
    for (size_t i = 0; i < sequence.q.size(); ++i) sequence.q[i] = i % dim == 0 ? query : Bf16{};
    for (size_t i = 0; i < sequence.k.size(); i += dim) sequence.k[i] = ToBf16(i == 5 * dim);
    for (Bf16& value : sequence.v) value = ToBf16(std::fabs(ToFloat(value)));
  });
}

// All keys weigh the same, and each element of the output counts those of one stretch.
TEST_P(LongFp8Test, LargeContextCountsEveryPageOnce) {
  CheckWith([](const AttentionHeads& heads, Sequence& sequence) {
    const size_t dim = heads.head_dim;
    sequence.q.assign(sequence.q.size(), Bf16{});
    sequence.v.assign(sequence.v.size(), Bf16{});
    for (size_t position = 0; position < kLength; ++position) {
      sequence.v[position * dim + position * dim / kLength] = ToBf16(1);
    }
  });
}

NIBBLE_TEST_ON_EVERY_DEVICE(LongFp8Test);
NIBBLE_TEST_ON_EVERY_DEVICE(AttentionTest);

}  // namespace
}  // namespace nibble::test
