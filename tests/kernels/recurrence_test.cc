#include "kernels/reference/recurrence.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <set>

#include "base/math.h"
#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"
#include "tests/kernels/support/random.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

constexpr int kNone = RecurrentRow::kNoState;
// A device's fast exponentials err by a few roundings of fp32, and a state gathers many of those.
constexpr double kDecodeRounding = 64 * reference::kF32Rounding;

struct Sequence {
  std::vector<Bf16> inputs;  // For each token: qkv, gate, decay, beta and padding.
  std::vector<Bf16> outputs;
};

// Some tokens of a sequence. States go by their number.
struct RowOfStep {
  Sequence* sequence;
  int position, tokens;
  int from, to;
  int snapshot = kNone, snapshot_tokens = 0;
  bool repeats = false;
  int kept = 0;  // In a step that verifies.
};

// One layer, whose states lie scattered over a pool of poison.
class Layer {
 public:
  // With `second`, it follows a layer of its own size, as it must to be committed.
  Layer(Device& device, RecurrentHeads heads, int states, bool second = false)
      : device_(device),
        first_cell_(second ? heads.cells() : 5),
        pitch_(RoundUp(heads.channels() + heads.value_width() + 2 * heads.value_heads, 8) + 8),
        table_pages_(CeilDiv(first_cell_ + heads.cells(), kSlabs * kCellsInSlabPage)),
        params_{.page_entries = states * table_pages_,
                .heads = heads,
                .pool = {kSlabs, states * table_pages_, kCellsInSlabPage * heads.cell_bytes() + 48},
                .first_cell = first_cell_,
                .eps = 1e-5F,
                .qkv_pitch = pitch_,
                .gate_pitch = pitch_,
                .decay_pitch = pitch_,
                .beta_pitch = pitch_,
                .states_readable_early = heads.value_heads % 2 == 0},
        tables_(random_.Permutation(params_.page_entries)),
        convolution_(random_.Floats(size_t{1} * heads.channels() * kConvolutionWidth, 0.5F)),
        decay_bias_(random_.Floats(heads.value_heads)),
        norm_weight_(random_.Floats(heads.dim)),
        pool_(device, params_.pool.bytes()) {
    // From a memory of hundreds of tokens to none at all.
    for (int head = 0; head < heads.value_heads; ++head) {
      decay_log_.push_back(-6 + 2.5F * static_cast<float>(head % 5));
    }
  }

  // A third of its tokens come in runs of equal ones, whose keys are then equal too.
  Sequence* NewSequence(int tokens) {
    Sequence& sequence = sequences_.emplace_back();
    std::vector<Bf16> token;
    for (int position = 0; position < tokens; ++position) {
      if (position % 30 < 20) token = random_.Bf16s(pitch_);
      sequence.inputs.insert(sequence.inputs.end(), token.begin(), token.end());
    }
    sequence.outputs.resize(size_t{1} * tokens * width());
    return &sequence;
  }
  Sequence* CopyOf(const Sequence* sequence) { return &sequences_.emplace_back(*sequence); }

  // A row of no tokens is a padding row, which has a token that nothing may touch. With a `room`
  // above 1, the step verifies and then commits.
  void Step(const std::vector<RowOfStep>& step, int decode_rows, int room = 1) {
    std::vector<RecurrentRow> rows;
    std::vector<Bf16> inputs;
    const auto table = [&](int state) { return state == kNone ? kNone : state * table_pages_; };
    for (const RowOfStep& row : step) {
      rows.push_back({static_cast<int>(inputs.size() / pitch_), row.tokens, row.position,
                      table(row.from), table(row.to), table(row.snapshot), row.snapshot_tokens,
                      row.repeats});
      if (row.tokens > 0) {
        std::copy_n(&row.sequence->inputs[size_t{1} * row.position * pitch_], row.tokens * pitch_,
                    std::back_inserter(inputs));
        if (!row.repeats) written_.insert({table(row.to), table(row.snapshot)});
      }
      inputs.resize(inputs.size() + std::max(room - row.tokens, 0) * pitch_, ToBf16(NAN));
    }
    RecurrenceParams params = params_;
    params.tokens = static_cast<int>(inputs.size() / pitch_);
    params.rows = static_cast<int>(rows.size());
    params.decode_rows = decode_rows;
    params.width = room;
    const Buffer<Bf16> x(device_, inputs), y(device_, params.output_elements());
    const Buffer<float> convolution(device_, convolution_), decay_log(device_, decay_log_),
        decay_bias(device_, decay_bias_), norm_weight(device_, norm_weight_);
    const Buffer<RecurrentRow> row_buffer(device_, rows);
    const Buffer<int32_t> pages(device_, tables_);
    RecurrenceBuffers buffers{{},         {},          {},         {},    convolution, decay_log,
                              decay_bias, norm_weight, row_buffer, pages, pool_,       y};
    SetInputs(x, buffers);
    if (room > 1) {
      VerifyAndCommit(step, params, buffers);
    } else {
      Must(device_.Execute(Must(RecurrenceSpec::Create(params)), buffers));
    }

    const std::vector<Bf16> outputs = y.Read();
    for (size_t i = 0; i < step.size(); ++i) {
      const Bf16* first = &outputs[size_t{1} * rows[i].first_token * width()];
      if (step[i].tokens == 0) {
        EXPECT_TRUE(IsPoison(std::as_bytes(std::span(first, width()))));
        continue;
      }
      std::copy_n(first, step[i].tokens * width(),
                  &step[i].sequence->outputs[size_t{1} * step[i].position * width()]);
    }
  }

  // In state 0, each cut a step of its own.
  void Run(Sequence* sequence, const std::vector<int>& ends, bool decodes) {
    int position = 0;
    for (const int end : ends) {
      Step({{sequence, position, end - position, position == 0 ? kNone : 0, 0}}, decodes ? 1 : 0);
      position = end;
    }
  }

  testing::AssertionResult IsRight(const Sequence* sequence, double rounding) const {
    RecurrenceParams params = params_;
    params.tokens = static_cast<int>(sequence->inputs.size() / pitch_);
    RecurrenceBuffers buffers{{}, {}, {}, {}, convolution_, decay_log_, decay_bias_, norm_weight_};
    SetInputs(sequence->inputs, buffers);
    return Matches(sequence->outputs, reference::Recurrence(params, buffers, rounding), width());
  }

  // Whether the pool is still poison, but for this layer's part of the states that rows wrote.
  bool KeptToItsCells() const {
    std::vector<std::byte> pool = pool_.Read();
    const std::vector<std::byte> poison = Buffer<std::byte>(device_, pool.size()).Read();
    const auto restore = [&](size_t offset, size_t bytes) {
      std::copy_n(&poison[offset], bytes, &pool[offset]);
    };
    for (const int table : written_) {
      for (int head = 0; table != kNone && head < params_.heads.value_heads; ++head) {
        restore(params_.MatrixOffset(&tables_[table], head), params_.heads.cell_bytes());
        restore(params_.TailOffset(&tables_[table], head),
                params_.heads.tail_elements() * sizeof(Bf16));
      }
    }
    return pool == poison;
  }

  std::vector<std::byte> pool() const { return pool_.Read(); }
  int width() const { return params_.heads.value_width(); }

 private:
  static constexpr int kSlabs = 3, kCellsInSlabPage = 2;

  // The first of the two layers commits poison, which nothing reads.
  void VerifyAndCommit(const std::vector<RowOfStep>& step, const RecurrenceParams& params,
                       RecurrenceBuffers buffers) {
    const size_t log_size = size_t{1} * params.tokens * params.heads.log_pitch();
    const Buffer<Bf16> log(device_, 2 * log_size);
    buffers.log = log.span().subspan(log_size);
    const std::vector<std::byte> before = pool();
    Must(Execute(device_, params, buffers));
    EXPECT_TRUE(pool() == before) << "verifying wrote a state";

    const auto second = [&](std::vector<float> values) {
      values.insert(values.begin(), values.size(), NAN);
      return Buffer<float>(device_, values);
    };
    std::vector<int32_t> counts;
    for (const RowOfStep& row : step) counts.push_back(row.kept);
    const Buffer<int32_t> kept(device_, counts);
    const auto convolution = second(convolution_), decay_log = second(decay_log_),
               decay_bias = second(decay_bias_);
    Must(Execute(device_,
                 RecurrenceCommitParams{params.rows, params.width, 2, params.page_entries,
                                        params.heads, params.pool},
                 RecurrenceCommitBuffers{log, convolution, decay_log, decay_bias, buffers.rows,
                                         kept, buffers.pages, pool_}));
    log.Read();  // The buffers must outlive the launch.
  }

  void SetInputs(std::span<const Bf16> all, RecurrenceBuffers& buffers) const {
    size_t first = 0;
    const auto next = [&](size_t count) {
      return all.subspan(std::exchange(first, first + count), all.size() - pitch_ + count);
    };
    buffers.qkv = next(params_.heads.channels());
    buffers.gate = next(width());
    buffers.decay = next(params_.heads.value_heads);
    buffers.beta = next(params_.heads.value_heads);
  }

  Device& device_;
  const int first_cell_;
  Random random_;
  const int pitch_, table_pages_;
  const RecurrenceParams params_;
  const std::vector<int32_t> tables_;
  std::vector<float> convolution_, decay_log_, decay_bias_, norm_weight_;
  const Buffer<std::byte> pool_;
  std::deque<Sequence> sequences_;
  std::set<int> written_;
};

constexpr RecurrentHeads kSmallHeads[] = {{1, 5, 16}, {3, 6, 32}, {2, 2, 64}, {1, 3, 128}};

class RecurrenceTest : public DeviceTest {
 protected:
  template <class Body>
  void ForEachSize(int states, Body body) {
    for (const RecurrentHeads& heads : kSmallHeads) {
      SCOPED_TRACE(absl::StrCat("heads of ", heads.dim));
      Layer layer(device(), heads, states);
      body(layer);
      EXPECT_TRUE(layer.KeptToItsCells());
    }
  }
};

TEST_P(RecurrenceTest, DecodesWithTheSameBitsInRowsOfAnyLength) {
  ForEachSize(1, [](Layer& layer) {
    Sequence *cut = layer.NewSequence(40), *whole = layer.CopyOf(cut);
    layer.Run(cut, {1, 2, 3, 4, 6, 39, 40}, /*decodes=*/true);
    EXPECT_TRUE(layer.IsRight(cut, kDecodeRounding));
    layer.Run(whole, {40}, /*decodes=*/true);
    EXPECT_TRUE(SameBits(whole->outputs, cut->outputs, layer.width()));
  });
}

// A token that a state takes once too often, or not at all, changes every later output.
TEST_P(RecurrenceTest, VerifiesAndCommitsWithTheBitsOfDecoding) {
  for (const RecurrentHeads& heads : kSmallHeads) {
    SCOPED_TRACE(absl::StrCat("heads of ", heads.dim));
    Layer layer(device(), heads, 3, /*second=*/true);
    Sequence *a = layer.NewSequence(44), *b = layer.NewSequence(44), *wrong = layer.NewSequence(44);
    Sequence *plain_a = layer.CopyOf(a), *plain_b = layer.CopyOf(b);
    for (Sequence* plain : {plain_a, plain_b}) layer.Run(plain, {44}, /*decodes=*/true);
    const auto row = [](Sequence* sequence, int position, int tokens, int kept, int from, int to) {
      return RowOfStep{.sequence = sequence,
                       .position = position,
                       .tokens = tokens,
                       .from = from,
                       .to = to,
                       .kept = kept};
    };
    layer.Step({{a, 0, 2, kNone, 0}, {b, 0, 1, kNone, 1}}, 2);
    layer.Step({row(a, 2, 4, 1, 0, 0), {}, row(b, 1, 3, 3, 1, 1)}, 3, 4);
    layer.Step({row(wrong, 3, 2, 0, 0, 2), row(wrong, 4, 2, 0, 1, 1)}, 2, 2);
    layer.Step({row(b, 4, 16, 11, 1, 1), row(a, 3, 16, 16, 2, 0)}, 2, 16);
    layer.Step({row(a, 19, 6, 2, 0, 2), row(b, 15, 1, 1, 1, 1)}, 2, 6);
    layer.Step({{a, 21, 23, 2, 2}, {b, 16, 28, 1, 1}}, 2);
    EXPECT_TRUE(SameBits(a->outputs, plain_a->outputs, layer.width()));
    EXPECT_TRUE(SameBits(b->outputs, plain_b->outputs, layer.width()));
  }
}

TEST_P(RecurrenceTest, PrefillsWhereverItIsCut) {
  ForEachSize(1, [](Layer& layer) {
    Sequence* sequence = layer.NewSequence(230);
    layer.Run(sequence, {1, 3, 15, 17, 81, 229, 230}, /*decodes=*/false);
    EXPECT_TRUE(layer.IsRight(sequence, reference::kBf16Rounding));
  });
}

TEST_P(RecurrenceTest, PrefillsWithTheSameBitsIfCutBetweenChunks) {
  ForEachSize(1, [](Layer& layer) {
    Sequence *cut = layer.NewSequence(150), *whole = layer.CopyOf(cut);
    layer.Run(whole, {150}, /*decodes=*/false);
    EXPECT_TRUE(layer.IsRight(whole, reference::kBf16Rounding));
    const std::vector<std::byte> state = layer.pool();
    layer.Run(cut, {16, 64, 144, 150}, /*decodes=*/false);
    EXPECT_TRUE(SameBits(cut->outputs, whole->outputs, layer.width()));
    EXPECT_TRUE(layer.pool() == state);
  });
}

TEST_P(RecurrenceTest, MixesFormsAndPaddingInAStep) {
  ForEachSize(3, [](Layer& layer) {
    Sequence *a = layer.NewSequence(23), *b = layer.NewSequence(71), *c = layer.NewSequence(36);
    layer.Step({{a, 0, 21, kNone, 0}, {b, 0, 70, kNone, 1}}, 0);
    layer.Step({{b, 70, 1, 1, 1}, {}, {a, 21, 1, 0, 0}, {}, {c, 0, 35, kNone, 2}}, 3);
    layer.Step({{a, 22, 1, 0, 0}, {c, 35, 1, 2, 2}, {}}, 3);
    for (const Sequence* sequence : {a, b, c}) {
      EXPECT_TRUE(layer.IsRight(sequence, reference::kBf16Rounding));
    }
  });
}

TEST_P(RecurrenceTest, ResumesFromASnapshotAsOftenAsItLikes) {
  for (const int decode_rows : {0, 1}) {
    for (const int at : {16, 80, 96}) {
      ForEachSize(3, [&](Layer& layer) {
        Sequence* first = layer.NewSequence(110);
        layer.Step({{first, 0, 14, kNone, 0}}, decode_rows);
        layer.Step({{first, 14, 82, 0, 0, 1, at - 14}}, decode_rows);
        layer.Step({{first, 96, 14, 0, 0}}, decode_rows);
        EXPECT_TRUE(layer.IsRight(first, reference::kBf16Rounding));
        for (const int state : {0, 2}) {
          Sequence* again = layer.CopyOf(first);
          layer.Step({{again, at - 1, 1, 1, 1, kNone, 0, /*repeats=*/true}}, decode_rows);
          layer.Step({{again, at, 110 - at, 1, state}}, decode_rows);
          EXPECT_TRUE(SameBits(again->outputs, first->outputs, layer.width()));
        }
      });
    }
  }
}

TEST_P(RecurrenceTest, RepeatsATokenWithoutTakingItAgain) {
  for (const int decode_rows : {0, 1}) {
    ForEachSize(1, [&](Layer& layer) {
      Sequence* sequence = layer.NewSequence(75);
      layer.Run(sequence, {5, 75}, decode_rows == 1);
      const std::vector<Bf16> outputs = sequence->outputs;
      const std::vector<std::byte> pool = layer.pool();
      layer.Step({{sequence, 74, 1, 0, 0, kNone, 0, /*repeats=*/true}}, decode_rows);
      EXPECT_TRUE(SameBits(sequence->outputs, outputs, layer.width()));
      EXPECT_TRUE(layer.pool() == pool);
    });
  }
}

TEST_P(RecurrenceTest, LargeHeadsAndBatches) {
  if (GetParam().starts_with("cpu_")) GTEST_SKIP() << "the small cases cover each instruction set";
  Layer layer(device(), {16, 48, 128}, 8);
  std::vector<RowOfStep> prompts, tokens;
  for (int state = 0; state < 8; ++state) {
    const int length = state == 0 ? 200 : 3 + state;
    Sequence* sequence = layer.NewSequence(length + 1);
    prompts.push_back({sequence, 0, length, kNone, state});
    tokens.push_back({sequence, length, 1, state, state});
  }
  layer.Step(prompts, 0);
  layer.Step(tokens, 8);
  for (const RowOfStep& row : tokens) {
    EXPECT_TRUE(layer.IsRight(row.sequence, reference::kBf16Rounding));
  }
  EXPECT_TRUE(layer.KeptToItsCells());
}

TEST_P(RecurrenceTest, LargePromptGathersNoError) {
  Layer layer(device(), {1, 2, 128}, 1);
  Sequence* sequence = layer.NewSequence(2100);
  layer.Run(sequence, {2048, 2100}, /*decodes=*/false);
  EXPECT_TRUE(layer.IsRight(sequence, reference::kBf16Rounding));
}

NIBBLE_TEST_ON_EVERY_DEVICE(RecurrenceTest);

TEST(RecurrenceSpecTest, RefusesByName) {
  const RecurrenceParams good{1, 1, 1, 1, {1, 2, 16}, {1, 1, 1024}, 0, 0, 64, 32, 2, 2};
  const auto with = [&](auto change) {
    RecurrenceParams params = good;
    change(params);
    return params.Validate();
  };
  using P = RecurrenceParams;
  EXPECT_TRUE(good.Validate().ok());
  EXPECT_THAT(with([](P& p) { p.heads.dim = 48; }), FailsWith("dim"));
  EXPECT_THAT(with([](P& p) { p.heads.key_heads = 3; }), FailsWith("key_heads"));
  EXPECT_THAT(with([](P& p) { p.decode_rows = 2; }), FailsWith("decode_rows"));
  EXPECT_THAT(with([](P& p) { p.pool.slab_page_bytes = 1008; }), FailsWith("slab_page_bytes"));
  EXPECT_THAT(with([](P& p) { p.first_cell = -1; }), FailsWith("first_cell"));
  EXPECT_THAT(with([](P& p) { p.eps = NAN; }), FailsWith("eps"));
  EXPECT_THAT(with([](P& p) { p.decay_pitch = 1; }), FailsWith("pitch"));
  EXPECT_THAT(with([](P& p) { p.gate_pitch = 36; }), FailsWith("gate_pitch"));
  const std::vector<Bf16> short_input(63);
  EXPECT_THAT(DeviceOrSkip("cpu")->Execute(Must(RecurrenceSpec::Create(good)), {short_input}),
              FailsWith("'qkv'"));
}

}  // namespace
}  // namespace nibble::test
