#include "kernels/reference/vision.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "kernels/reference/attention.h"
#include "tests/kernels/support/attention_step.h"
#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"
#include "tests/kernels/support/random.h"

namespace nibble::test {
namespace {

class VisionTest : public DeviceTest {
 protected:
  template <class Params>
  void Run(const Params& params, const typename Params::Buffers& buffers) {
    Must(device().Execute(Must(Validated<Params>::Create(params)), buffers));
  }

  // Every place of a grid, shuffled.
  std::vector<PatchPlace> Places(int rows, int columns) {
    std::vector<PatchPlace> places;
    for (const int i : random_.Permutation(rows * columns))
      places.push_back({i / columns, i % columns});
    return places;
  }

  Random random_;
};

TEST_P(VisionTest, Patches) {
  for (const int side : {1, 16}) {
    const PatchesParams params{15, side, 5 * side, 3 * side, {0.01f, 0.02f, 0.03f}, {-1, 0, 2}};
    std::vector<uint8_t> image(3 * params.width * params.height);
    for (uint8_t& value : image) value = random_.Below(256);
    const std::vector<PatchPlace> list = Places(3, 5);
    const Buffer<uint8_t> pixels(device(), image);
    const Buffer<PatchPlace> places(device(), list);
    const Buffer<Bf16> y(device(), image.size());
    Run(params, {pixels, places, y});
    EXPECT_TRUE(Matches(y.Read(), reference::Patches(params, image, list), 3 * side * side));
  }
}

TEST_P(VisionTest, AddPositions) {
  for (const PositionTable kind : {PositionTable::kSquare, PositionTable::kAxes}) {
    for (const auto& [rows, columns] : {std::pair{1, 1}, {1, 7}, {7, 7}, {4, 6}, {20, 9}}) {
      const int side = kind == PositionTable::kAxes ? 20 : 7;
      const AddPositionsParams params{rows * columns, 72, kind, side, rows, columns};
      const std::vector<Bf16> entries = random_.Bf16s(params.table_rows() * 72);
      const std::vector<Bf16> before = random_.Bf16s(params.patches * 72);
      const std::vector<PatchPlace> list = Places(rows, columns);
      const Buffer<Bf16> table(device(), entries), y(device(), before);
      const Buffer<PatchPlace> places(device(), list);
      Run(params, {table, places, y});
      EXPECT_TRUE(Matches(y.Read(), reference::AddPositions(params, entries, list, before), 72))
          << rows << " x " << columns;
    }
  }
}

TEST_P(VisionTest, LayerNorm) {
  for (const auto& [rows, columns] : {std::pair{1, 1}, {3, 7}, {70, 1152}}) {
    const LayerNormParams params{rows, columns, 1e-6f};
    // The mean is far from zero.
    std::vector<Bf16> input = random_.Bf16s(rows * columns);
    for (Bf16& value : input) value = ToBf16(ToFloat(value) + 30);
    const std::vector<float> weights = random_.Floats(columns), biases = random_.Floats(columns);
    const Buffer<Bf16> x(device(), input), y(device(), input.size());
    const Buffer<float> weight(device(), weights), bias(device(), biases);
    Run(params, {x, weight, bias, y});
    Run(params, {x, weight, bias, x});
    EXPECT_TRUE(Matches(y.Read(), reference::LayerNorm(params, input, weights, biases), columns));
    EXPECT_TRUE(SameBits(x.Read(), y.Read(), columns)) << "in place";
  }
}

TEST_P(VisionTest, Gelu) {
  for (const bool exact : {false, true}) {
    const GeluParams params{50'001, exact};
    const std::vector<Bf16> input = random_.Bf16s(params.elements, 3);
    const Buffer<Bf16> x(device(), input);
    Run(params, {x});
    EXPECT_TRUE(Matches(x.Read(), reference::Gelu(params, input), input.size()));
  }
}

TEST_P(VisionTest, Clamp) {
  for (const float low : {-0.7f, -INFINITY}) {
    const ClampParams params{50'001, low, 1.3f};
    const std::vector<Bf16> input = random_.Bf16s(params.elements);
    const Buffer<Bf16> x(device(), input), y(device(), input.size());
    Run(params, {x, y});
    EXPECT_TRUE(Matches(y.Read(), reference::Clamp(params, input), input.size()));
  }
}

// The shapes are those of Qwen's tower, of Gemma's, and of Qwen's decoder.
TEST_P(VisionTest, AxialRope) {
  for (const AxialRopeParams& params : {AxialRopeParams{37, 3, 72, 2, 1, 36, 36},
                                        {37, 3, 72, 2, 2, 18, 18},
                                        {37, 2, 256, 3, 1, 32, 32, 1.1f}}) {
    const std::vector<Bf16> input = random_.Bf16s(params.tokens * params.heads * params.head_dim);
    std::vector<int32_t> places(params.tokens * params.axes), axes(params.parts * params.pairs);
    std::vector<uint64_t> speeds(axes.size());
    for (int32_t& place : places) place = random_.Below(200'000);
    for (int32_t& axis : axes) axis = random_.Below(params.axes);
    for (uint64_t& speed : speeds) speed = random_.Word() >> 3;
    const Buffer<Bf16> x(device(), input);
    const Buffer<int32_t> positions(device(), places), pair_axes(device(), axes);
    const Buffer<uint64_t> turns(device(), speeds);
    Run(params, {x, positions, turns, pair_axes});
    EXPECT_TRUE(Matches(x.Read(), reference::AxialRope(params, input, places, speeds, axes),
                        params.head_dim));
  }
}

// As in a tower, a row begins at position 0 whichever patches it has, and sees the whole cache.
TEST_P(VisionTest, AttentionSeesEveryPatch) {
  for (const auto& [tokens, length, kv_heads, head_dim] :
       {std::array{1, 1, 4, 8}, {37, 301, 2, 72}, {130, 515, 4, 72}, {129, 129, 4, 64}}) {
    const int page_tokens = device().page_tokens(), width = 4 * head_dim;
    const CacheShape shape{CeilDiv(length, page_tokens), page_tokens, kv_heads, head_dim};
    const std::vector<Bf16> queries = random_.Bf16s(tokens * width);
    const std::vector<Bf16> keys = random_.Bf16s(length * kv_heads * head_dim);
    const std::vector<Bf16> values = random_.Bf16s(keys.size());
    std::vector<int32_t> counted(length);
    std::iota(counted.begin(), counted.end(), 0);
    const Buffer<Bf16> q(device(), queries), k(device(), keys), v(device(), values);
    const Buffer<Bf16> y(device(), queries.size()), alone(device(), width);
    const Buffer<std::byte> cache(device(), shape.bytes());
    const Buffer<int32_t> numbers(device(), counted);
    const Buffer<int32_t> last_seen(device(), std::vector<int32_t>(tokens, length - 1));
    Run(CacheAppendParams{length, shape}, {k, v, numbers, cache});

    AttentionParams params{0, 1, 0, shape.pages, 4, shape, 0.25f};
    const auto attend_last = [&](int count, std::span<Bf16> output) {
      const Buffer<AttentionRow> rows(device(), std::vector<AttentionRow>{{.tokens = count}});
      params.tokens = count;
      Run(params, {.q = q.span().last(output.size()),
                   .cache = cache,
                   .rows = rows,
                   .pages = numbers.span().first(shape.pages),
                   .y = output,
                   .last_seen = last_seen.span().first(count)});
    };
    attend_last(tokens, y);
    attend_last(1, alone);
    const std::vector<Bf16> all = y.Read();
    for (int first = 0; first < all.size(); first += width) {
      const auto query = std::span(queries).subspan(first, width);
      EXPECT_TRUE(Matches(std::span(all).subspan(first, width),
                          reference::Attention(params, query, keys, values), head_dim));
    }
    EXPECT_TRUE(SameBits(alone.Read(), std::span(all).last(width), head_dim));
  }
}

TEST_P(VisionTest, Pool) {
  const PoolParams params{11, 9, 72};
  const std::vector<Bf16> input = random_.Bf16s(11 * 9 * 72);
  const std::vector<float> scales = random_.Floats(72, 30), shifts = random_.Floats(72);
  const Buffer<Bf16> x(device(), input), y(device(), 11 * 72);
  const Buffer<float> scale(device(), scales), shift(device(), shifts);
  Run(params, {x, scale, shift, y});
  EXPECT_TRUE(Matches(y.Read(), reference::Pool(params, input, scales, shifts), 72));
}

// A token that sees ahead gets what a causal one would at that position, with a longer window.
TEST_P(VisionTest, AttentionSeesToTheEndOfAnImage) {
  constexpr int kFirst = 30, kTokens = 150, kImageBegin = 50, kImageEnd = 161;
  for (const auto& [window, head_dim] : {std::pair{0, 32}, {24, 32}, {24, 256}}) {
    const AttentionHeads heads{2, 2, head_dim, window};
    const int width = 4 * head_dim;
    const Sequence sequence(heads, kFirst + kTokens, random_);
    std::vector<int32_t> last_seen;
    for (int at = kFirst; at < kFirst + kTokens; ++at) {
      last_seen.push_back(at >= kImageBegin && at < kImageEnd ? kImageEnd - 1 : at);
    }
    const std::vector<Bf16> all =
        RunAttention(device(), heads, {{&sequence, kFirst, kTokens}}, 0, last_seen)[0];
    for (int token = 0; token < kTokens; ++token) {
      const int ahead = last_seen[token] - kFirst - token;
      Sequence moved = sequence;
      moved.first_query = ahead;
      const AttentionHeads longer{2, 2, head_dim, window > 0 ? window + ahead : 0};
      EXPECT_TRUE(Matches(std::span(all).subspan(token * width, width),
                          ExpectedAttention(longer, {&moved, last_seen[token], 1}), head_dim))
          << "window " << window << ", token " << token;
    }
  }
}

NIBBLE_TEST_ON_EVERY_DEVICE(VisionTest);

}  // namespace
}  // namespace nibble::test
