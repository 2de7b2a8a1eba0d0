#include "kernels/reference/drafting.h"

#include <gmock/gmock.h>

#include <cmath>

#include "kernels/reference/linear.h"
#include "kernels/reference/sampling.h"
#include "kernels/spec/stored.h"
#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"
#include "tests/kernels/support/random.h"

namespace nibble::test {
namespace {

using reference::Values;

// The elements of a cache, in its device's order. Poison is NaN, though in FP8 only every other
// byte.
std::vector<float> Elements(const std::vector<std::byte>& cache, KvFormat format) {
  std::vector<float> elements(cache.size() / BytesOf(format));
  for (int64_t i = 0; i < std::ssize(elements); ++i) {
    elements[i] = format == KvFormat::kFp8 ? FromE4M3(static_cast<uint32_t>(cache[i]))
                                           : FloatAt(cache.data(), FloatType::kBf16, i);
  }
  return elements;
}

template <class T>
std::vector<T> Part(const std::vector<T>& all, size_t first, size_t count) {
  return {all.begin() + first, all.begin() + first + count};
}

Values Exactly(const std::vector<Bf16>& values) {
  Values exact;
  for (const Bf16 value : values) exact.push_back({ToFloat(value)});
  return exact;
}

class DraftingTest : public DeviceTest {
 protected:
  void CheckJoin(int rows, int columns, int table_columns, int norms, bool copies_normed) {
    SCOPED_TRACE(absl::StrCat(rows, " x ", columns, " with ", norms, " norms"));
    constexpr int kTokens = 19;
    const RandomMatrix stored({WeightFormat::Affine()}, kTokens, std::max(table_columns, 64),
                              random_);
    const auto table = Must(device().Load(stored.source()));
    JoinParams params{rows, columns, columns + 3, table_columns + columns + 5};
    params.scale = 2;
    params.copies_normed = copies_normed;
    if (table_columns > 0) params.table = table->shape();

    const std::vector<int32_t> recent = {7, kNonFiniteLogits}, sources = random_.Permutation(rows);
    std::vector<int32_t> ids(table_columns > 0 ? rows : 0);
    for (int32_t& id : ids) id = random_.Below(kTokens + 2) - 2;
    const std::vector<Bf16> x = random_.Bf16s(rows * params.x_pitch, 3);
    const std::vector<float> weights[] = {random_.Floats(norms > 0 ? table_columns : 0),
                                          random_.Floats(norms > 1 ? columns : 0),
                                          random_.Floats(norms > 0 ? columns : 0)};
    const Buffer<float> w0(device(), weights[0]), w1(device(), weights[1]),
        w2(device(), weights[2]);
    const Buffer<int32_t> ids_in(device(), ids), recent_in(device(), recent),
        sources_in(device(), sources);
    const Buffer<Bf16> x_in(device(), x, Alignment::kElement), copy(device(), rows * columns),
        y(device(), rows * params.y_pitch, Alignment::kElement);
    Must(Execute(device(), params,
                 {ids_in,
                  recent_in,
                  table.get(),
                  {w0, 0.5f},
                  x_in,
                  sources_in,
                  {w1, 0.25f},
                  {w2, 0.125f},
                  y,
                  copy}));

    const std::vector<Bf16> joined = y.Read(), copied = copy.Read();
    const Values table_weights = reference::Weights(stored.source());
    for (int row = 0; row < rows; ++row) {
      Values wanted;
      if (table_columns > 0) {
        wanted = reference::Embedding(table_columns, {&ids[row], 1}, recent, table_weights);
        for (auto& [value, tolerance] : wanted) value *= 2, tolerance *= 2;
        wanted = reference::InnerNormed(wanted, {weights[0], 0.5f});
      }
      const std::vector<Bf16> read = Part(x, sources[row] * params.x_pitch, columns);
      const Values features = reference::InnerNormed(
          reference::InnerNormed(Exactly(read), {weights[1], 0.25f}), {weights[2], 0.125f});
      wanted.insert(wanted.end(), features.begin(), features.end());
      const std::vector<Bf16> got = Part(joined, row * params.y_pitch, wanted.size());
      ASSERT_TRUE(Matches(got, wanted, wanted.size())) << row;
      EXPECT_TRUE(IsPoison(joined[row * params.y_pitch + wanted.size()]));
      EXPECT_TRUE(SameBits(Part(copied, row * columns, columns),
                           copies_normed ? Part(got, table_columns, columns) : read, columns));
    }
  }

  // Only a device knows the order within its pages, so the plain kernels give what is wanted.
  void CheckAppendKeys(int layers, int kv_heads, const Rotation& rotation,
                       KvFormat format = KvFormat::kBf16) {
    constexpr int kTokens = 5;
    const CacheShape shape{2, device().page_tokens(), kv_heads, rotation.head_dim, format};
    const int columns = kv_heads * rotation.head_dim;
    const AppendKeysParams params{kTokens, layers, 2 * layers * columns + 8, shape, rotation};
    const std::vector<Bf16> x = random_.Bf16s(kTokens * params.pitch);
    const Buffer<Bf16> x_in(device(), x);
    const Buffer<int32_t> positions(device(), {0, 1, 70000, 3, 911});
    const Buffer<uint64_t> turns(device(), rotation.Turns());
    std::vector<Buffer<float>> weights;
    std::vector<Buffer<int32_t>> places;
    std::vector<Buffer<std::byte>> caches;
    AppendKeysBuffers buffers{x_in, positions, turns};
    for (int layer = 0; layer < layers; ++layer) {
      std::vector<int32_t> own = Part(random_.Permutation(2 * shape.page_tokens), 0, kTokens);
      own[layer % kTokens] = -1;
      buffers.layers[layer] = {
          {weights.emplace_back(device(), random_.Floats(layer == 1 ? 0 : shape.head_dim)), 0.25f},
          places.emplace_back(device(), own),
          caches.emplace_back(device(), shape.bytes()).bytes()};
    }
    Must(Execute(device(), params, buffers));

    for (int layer = 0; layer < layers; ++layer) {
      const Buffer<Bf16> k(device(), kTokens * columns), v(device(), kTokens * columns);
      const Buffer<std::byte> cache(device(), shape.bytes());
      const CopyRowsParams split{kTokens, columns, params.pitch, columns};
      Must(Execute(device(), split, {x_in.span().subspan(2 * layer * columns), k}));
      Must(Execute(device(), split, {x_in.span().subspan((2 * layer + 1) * columns), v}));
      if (layer != 1) {
        Must(Execute(device(), RmsNormParams{kTokens * kv_heads, shape.head_dim, 0.25f},
                     {k, weights[layer], k}));
      }
      Must(Execute(device(), RopeParams{kTokens, kv_heads, rotation}, {k, positions, turns, k}));
      Must(Execute(device(), CacheAppendParams{kTokens, shape},
                   {k, v, places[layer], cache.bytes()}));
      const std::vector<float> got = Elements(caches[layer].Read(), format),
                               wanted = Elements(cache.Read(), format);
      for (size_t i = 0; i < got.size(); ++i) {
        ASSERT_EQ(std::isnan(got[i]), std::isnan(wanted[i])) << layer << " " << i;
        if (std::isnan(got[i])) continue;
        // The order of the norm's sum may change one rounding of a number below 8, and with it the
        // rounding to FP8.
        const float step = format == KvFormat::kFp8 ? std::fabs(wanted[i]) / 8 : 0;
        ASSERT_NEAR(got[i], wanted[i], 0x1p-4 + step) << layer << " " << i;
      }
    }
  }

  Random random_;
};

TEST_P(DraftingTest, Join) {
  CheckJoin(3, 64, 64, 1, false);
  CheckJoin(2, 333, 0, 2, true);
  CheckJoin(4, 40, 192, 0, false);
  CheckJoin(1, JoinParams::kMaxColumns, 5120, 2, true);
  CheckJoin(140, 520, 64, 1, true);
}

TEST_P(DraftingTest, AppendKeys) {
  CheckAppendKeys(1, 2, {256, 64, 64, 1e7});
  CheckAppendKeys(3, 1, {24, 8, 24, 100, {}, 1.25f});
  CheckAppendKeys(AppendKeysParams::kMaxLayers, 3, {64, 64, 64, 1e4});
  CheckAppendKeys(1, 2, {256, 64, 64, 1e7}, KvFormat::kFp8);
  CheckAppendKeys(3, 1, {48, 16, 48, 100, {}, 1.25f}, KvFormat::kFp8);
  CheckAppendKeys(2, 3, {128, 128, 128, 1e4}, KvFormat::kFp8);
}

TEST_P(DraftingTest, BlockConvolution) {
  for (const bool adds : {false, true}) {
    const BlockConvolutionParams params{3, 4, 48, adds ? 3 : 2, 16, 11, adds};
    const size_t count = params.output_elements();
    std::vector<Bf16> x = random_.Bf16s(count);
    const std::vector<Bf16> before = random_.Bf16s(count), dynamic = random_.Bf16s(12 * 11);
    const std::vector<float> base = random_.Floats(params.kernel * 48);
    Values wanted = reference::BlockConvolution(params, x, base, dynamic, before);
    x[3 * 48] = ToBf16(NAN);  // A block's padding must not reach the next block.
    const Buffer<Bf16> x_in(device(), x), dynamic_in(device(), dynamic), y(device(), before),
        cleared(device(), adds ? 0 : count);
    const Buffer<float> base_in(device(), base);
    Must(Execute(device(), params, {x_in, base_in, dynamic_in, y, cleared}));
    std::vector<Bf16> got = y.Read();
    EXPECT_TRUE(std::isnan(ToFloat(got[3 * 48])));
    got[3 * 48] = {};
    wanted[3 * 48] = {};
    EXPECT_TRUE(Matches(got, wanted, 48));
    EXPECT_TRUE(SameBits(cleared.Read(), std::vector<Bf16>(adds ? 0 : count), 48));
  }
}

TEST_P(DraftingTest, SelectDraftsSamplesAsTheTargetWill) {
  constexpr int kVocabulary = 90, kSampleable = 80, kRank = 72, kWidth = 6, kCandidates = 16;
  const SamplingSettings kinds[] = {{},
                                    {.temperature = 3},
                                    {.temperature = 9, .top_k = 3},
                                    {.temperature = 4, .top_k = 9, .top_p = 0.6f},
                                    {.temperature = 4, .min_p = 0.5f},
                                    {.repetition_penalty = 2, .presence_penalty = 5}};
  constexpr int kRows = 2 * std::size(kinds), kEntries = (kWidth - 1) * kRows;
  const RandomMatrix first({}, kVocabulary, kRank, random_),
      second({}, kVocabulary, kRank, random_);
  const auto predecessors = Must(device().Load(first.source()));
  const auto successors = Must(device().Load(second.source()));
  const std::vector<float> logits = random_.Floats(kEntries * kVocabulary, 3);
  const std::vector<Bf16> hidden = random_.Bf16s(kEntries * kRank, 0.5f);
  std::vector<TokenState> states(kVocabulary);
  for (TokenState& state : states)
    state = {random_.Uniform(-2, 2), static_cast<uint32_t>(random_.Below(2))};

  std::vector<PositionScores> scores(kEntries);
  std::vector<SampleRow> samples(kEntries);
  std::vector<int32_t> given(kRows * kWidth, -7);
  for (int entry = 0; entry < kEntries; ++entry) {
    const int j = entry / kRows, row = entry % kRows;
    given[row * kWidth] = row;
    // Few tokens take part, so that a row's earlier drafts are candidates again.
    const std::vector<int32_t> tokens = random_.Permutation(20);
    for (int i = 0; i < kCandidates; ++i) scores[entry].top[i].token = 62 + tokens[i];
    SampleRow& sample = samples[entry] = {kinds[row / 2], row == 3 && j >= 2 ? -1 : 0, 40 + j};
    sample.settings.seed = row;
    sample.use_state = sample.settings.has_penalties();
    sample.first_draft = row * kWidth + 1;
    sample.drafts = j;
  }
  const Buffer<float> logits_in(device(), logits);
  const Buffer<PositionScores> scores_in(device(), scores);
  const Buffer<Bf16> hidden_in(device(), hidden);
  const Buffer<SampleRow> samples_in(device(), samples);
  const Buffer<TokenState> states_in(device(), states);
  const Buffer<int32_t> ids(device(), given);
  Must(Execute(device(),
               SelectDraftsParams{kRows, kWidth, kCandidates, kSampleable, predecessors->shape(),
                                  successors->shape(), 0.5f},
               {logits_in, scores_in, hidden_in, predecessors.get(), successors.get(), samples_in,
                states_in, ids}));

  const std::vector<int32_t> got = ids.Read();
  const Values p = reference::Weights(first.source()), s = reference::Weights(second.source());
  for (int entry = 0; entry < kEntries; ++entry) {
    const int j = entry / kRows, at = entry % kRows * kWidth + j;
    if (samples[entry].slot < 0) {
      EXPECT_EQ(got[at + 1], -7);
      continue;
    }
    std::vector<int> candidates;
    for (int i = 0; i < kCandidates; ++i) candidates.push_back(scores[entry].top[i].token);
    std::vector<float> paired =
        reference::SelectorLogits(Part(logits, entry * kVocabulary, kVocabulary), candidates,
                                  got[at], Part(hidden, entry * kRank, kRank), p, s, 0.5);
    paired.resize(kSampleable);
    std::vector<TokenState> counted = states;
    for (int i = 0; i < j; ++i) ++counted[got[at - i]].marks;
    SampleRow alone = samples[entry];
    alone.drafts = 0;
    ASSERT_THAT(reference::AcceptableSamples(alone, paired, counted),
                testing::Contains(got[at + 1]))
        << entry;
  }
}

TEST_P(DraftingTest, KeepClusters) {
  for (const auto& [clusters, size, kept] : {std::tuple{5, 40, 2}, {600, 3, 32}, {4, 1, 4}}) {
    const int vocabulary = clusters * size;
    const std::vector<int32_t> tokens = random_.Permutation(vocabulary);
    const std::vector<float> scores = random_.Floats(3 * clusters);
    const std::vector<float> before = random_.Floats(3 * vocabulary);
    const Buffer<float> scores_in(device(), scores), logits(device(), before);
    const Buffer<int32_t> tokens_in(device(), tokens);
    Must(Execute(device(), KeepClustersParams{3, vocabulary, clusters, kept},
                 {scores_in, tokens_in, logits}));
    const std::vector<float> got = logits.Read();
    for (int row = 0; row < 3; ++row) {
      EXPECT_TRUE(
          Matches(Part(got, row * vocabulary, vocabulary),
                  reference::KeepClusters(kept, Part(scores, row * clusters, clusters), tokens,
                                          Part(before, row * vocabulary, vocabulary)),
                  vocabulary));
    }
  }
}

NIBBLE_TEST_ON_EVERY_DEVICE(DraftingTest);

}  // namespace
}  // namespace nibble::test
