// Memory, the queue, and the checks that come before a launch.
#include <cstdint>
#include <numeric>
#include <thread>

#include "absl/time/clock.h"
#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/devices.h"
#include "tests/kernels/support/random.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using QueueTest = DeviceTest;

TEST_P(QueueTest, AllocationsAreAligned) {
  for (const size_t bytes : {1, 100, 1 << 20}) {
    const Array<char> array = Must(device().Allocate<char>(bytes));
    EXPECT_EQ(reinterpret_cast<uintptr_t>(array.data()) % 256, 0);
  }
}

TEST_P(QueueTest, SurvivesAnAllocationThatIsTooLarge) {
  const MemoryInfo memory = Must(device().memory());
  EXPECT_GT(memory.free_bytes, 0);
  EXPECT_LE(memory.free_bytes, memory.total_bytes);
  EXPECT_EQ(device().Allocate<char>(2 * memory.total_bytes).status().code(),
            absl::StatusCode::kResourceExhausted);

  const Buffer<Bf16> x(device(), {ToBf16(1), ToBf16(2)}), y(device(), {ToBf16(3), ToBf16(4)});
  ASSERT_OK(device().Execute(Must(AddSpec::Create({1, 2})), {x, y}));
  EXPECT_EQ(y.Read(), (std::vector{ToBf16(4), ToBf16(6)}));
}

TEST_P(QueueTest, RefusesACountWhoseSizeOverflows) {
  for (const size_t count : {SIZE_MAX / 4 + 2, SIZE_MAX / 4, SIZE_MAX}) {
    const absl::Status status = device().Allocate<float>(count).status();
    EXPECT_EQ(status.code(), absl::StatusCode::kResourceExhausted);
    EXPECT_THAT(status, FailsWith("overflows"));
    EXPECT_THAT(device().AllocateStaging<float>(count).status(), FailsWith("overflows"));
  }
}

TEST_P(QueueTest, CopiesRefuseSpansOfDifferentSizes) {
  const Buffer<std::byte> buffer(device(), 8);
  std::vector<std::byte> host(9);
  EXPECT_THAT(device().Upload(host, buffer), FailsWith("'destination'"));
  EXPECT_THAT(device().Download(buffer, host), FailsWith("'destination'"));
  EXPECT_TRUE(IsPoison(std::span<const std::byte>(buffer.Read())));
}

TEST_P(QueueTest, WorkRunsInOrderAndReplaysFromAnyThread) {
  const Array<Bf16> staged = Must(device().AllocateStaging<Bf16>(2));
  staged.data()[0] = ToBf16(1);
  const Buffer<Bf16> x(device(), 1), y(device(), std::vector{ToBf16(10)});
  const AddSpec add = Must(AddSpec::Create({1, 1}));
  const auto recording = Must(device().Record([&] { return device().Execute(add, {x, y}); }));
  const auto fence = Must(device().MakeFence());

  std::thread([&] {
    EXPECT_OK(device().Upload(std::as_bytes(staged.first(1)), x.bytes()));
    for (int i = 0; i < 3; ++i) EXPECT_OK(recording->Replay());
    EXPECT_OK(device().Download(y.bytes(), std::as_writable_bytes(staged.span().last(1))));
    EXPECT_OK(fence->Place());
  }).join();
  ASSERT_TRUE(Must(fence->Wait(absl::Now() + absl::Minutes(1))));
  EXPECT_EQ(ToFloat(staged.data()[1]), 13);  // Recording did not run it.
}

TEST_P(QueueTest, AnotherThreadUploadsBesideTheQueue) {
  std::vector<int32_t> values(700'001);  // Several of a GPU's pieces, and part of one.
  std::iota(values.begin(), values.end(), 0);
  const Buffer<int32_t> copy(device(), values.size());
  const Buffer<Bf16> x(device(), std::vector{ToBf16(1)}), y(device(), std::vector{ToBf16(0)});
  ASSERT_EQ(y.Read(), std::vector{ToBf16(0)});  // This waits for the buffers' own uploads.

  std::thread beside([&] {
    EXPECT_OK(device().UploadBesideQueue(std::as_bytes(std::span(values)), copy.bytes()));
  });
  for (int i = 0; i < 200; ++i) EXPECT_OK(device().Execute(Must(AddSpec::Create({1, 1})), {x, y}));
  beside.join();
  EXPECT_EQ(copy.Read(), values);
  EXPECT_EQ(y.Read(), std::vector{ToBf16(200)});
  EXPECT_FALSE(device().UploadBesideQueue(std::as_bytes(std::span(values)), y.bytes()).ok());
}

NIBBLE_TEST_ON_EVERY_DEVICE(QueueTest);

// No launch gets past its checks here, so all buffers can share one block of poison.
class RefusalTest : public DeviceTest {
 protected:
  template <class T>
  std::span<T> Span(size_t count) {
    if (!memory_) memory_.emplace(device(), 1 << 16);
    return {reinterpret_cast<T*>(memory_->bytes().data()), count};
  }

  void TearDown() override {
    if (memory_) {
      EXPECT_TRUE(IsPoison(std::span<const std::byte>(memory_->Read())));
    }
  }

  template <class Spec, class Buffers, class T>
  void ExpectChecked(const Spec& spec, Buffers buffers, std::span<T> Buffers::*member,
                     const std::string& name) {
    const std::span<T> right = buffers.*member;
    for (const size_t size : {right.size() - 1, right.size() + 1}) {
      buffers.*member = {right.data(), size};
      EXPECT_THAT(device().Execute(spec, buffers), FailsWith("buffer '" + name + "'"));
    }
  }

 private:
  std::optional<Buffer<std::byte>> memory_;
};

#define EXPECT_CHECKED(spec, buffers, name) \
  ExpectChecked(spec, buffers, &decltype(buffers)::name, #name)

TEST_P(RefusalTest, Elementwise) {
  const auto convert = Must(ConvertSpec::Create({5, FloatType::kF32, FloatType::kF16}));
  const ConvertBuffers converted{Span<std::byte>(20), Span<std::byte>(10)};
  EXPECT_CHECKED(convert, converted, x);
  EXPECT_CHECKED(convert, converted, y);

  const std::span<Bf16> rows = Span<Bf16>(15);
  const auto norm = Must(RmsNormSpec::Create({3, 5, 0}));
  const RmsNormBuffers normed{rows, Span<float>(5), rows};
  EXPECT_CHECKED(norm, normed, x);
  EXPECT_CHECKED(norm, normed, weight);
  EXPECT_CHECKED(norm, normed, y);
  EXPECT_THAT(device().Execute(Must(RmsNormSpec::Create({3, 5, 0, false})), normed),
              FailsWith("'weight'"));

  const auto activation = Must(GatedActivationSpec::Create({3, 5}));
  const GatedActivationBuffers gated{rows, rows, rows};
  EXPECT_CHECKED(activation, gated, gate);
  EXPECT_CHECKED(activation, gated, up);
  EXPECT_CHECKED(activation, gated, y);

  const auto add = Must(AddSpec::Create({3, 5}));
  const AddBuffers added{rows, rows};
  EXPECT_CHECKED(add, added, x);
  EXPECT_CHECKED(add, added, y);

  const auto cap = Must(SoftCapSpec::Create({3, 5, 30}));
  const SoftCapBuffers capped{Span<float>(15)};
  EXPECT_CHECKED(cap, capped, logits);

  const auto gather = Must(GatherSpec::Create({3, 2, 5}));
  const GatherBuffers gathered{rows, Span<int32_t>(2), Span<Bf16>(10)};
  EXPECT_CHECKED(gather, gathered, x);
  EXPECT_CHECKED(gather, gathered, indices);
  EXPECT_CHECKED(gather, gathered, y);

  const auto rope = Must(RopeSpec::Create({3, 1, {5, 4, 4, 1e4}}));
  const RopeBuffers turned{rows, Span<int32_t>(3), Span<uint64_t>(2), rows};
  EXPECT_CHECKED(rope, turned, x);
  EXPECT_CHECKED(rope, turned, positions);
  EXPECT_CHECKED(rope, turned, turns);
  EXPECT_CHECKED(rope, turned, y);
}

TEST_P(RefusalTest, Matrices) {
  Random random;
  const auto load = [&](const Storage& storage, int rows) {
    return Must(device().Load(RandomMatrix(storage, rows, 64, random).source()));
  };
  const auto matrix = load({}, 3), taller = load({}, 4), packed = load({WeightFormat::Table()}, 3);
  EXPECT_THAT(device().Load({.shape = {3, 64}}).status(), FailsWith("'data'"));

  const LinearPlan plan = device().Compile(Must(LinearSpec::Create({2, matrix->shape(), true})));
  LinearBuffers linear{Span<Bf16>(128), matrix.get(), Span<float>(3), Span<std::byte>(12)};
  EXPECT_CHECKED(plan, linear, x);
  EXPECT_CHECKED(plan, linear, bias);
  EXPECT_CHECKED(plan, linear, y);
  EXPECT_THAT(device().Execute(LinearPlan{plan.spec, LinearPath::kGemv}, linear),
              FailsWith("one token"));

  const auto embedding = Must(EmbeddingSpec::Create({2, matrix->shape(), 4}));
  EmbeddingBuffers embedded{Span<int32_t>(2), Span<int32_t>(4), matrix.get(), Span<Bf16>(128)};
  EXPECT_CHECKED(embedding, embedded, ids);
  EXPECT_CHECKED(embedding, embedded, recent);
  EXPECT_CHECKED(embedding, embedded, y);

  for (const Matrix* wrong : std::vector<Matrix*>{nullptr, taller.get(), packed.get()}) {
    linear.weights = embedded.weights = wrong;
    EXPECT_THAT(device().Execute(plan, linear), FailsWith("'weights'"));
    EXPECT_THAT(device().Execute(embedding, embedded), FailsWith("'weights'"));
  }
}

TEST_P(RefusalTest, Attention) {
  CacheShape shape{2, device().page_tokens(), 1, 8};
  const std::span<std::byte> memory = Span<std::byte>(shape.bytes());
  const auto append = Must(CacheAppendSpec::Create({3, shape}));
  const CacheAppendBuffers appended{Span<Bf16>(24), Span<Bf16>(24), Span<int32_t>(3), memory};
  EXPECT_CHECKED(append, appended, k);
  EXPECT_CHECKED(append, appended, v);
  EXPECT_CHECKED(append, appended, places);
  EXPECT_CHECKED(append, appended, cache);

  const auto attention = Must(AttentionSpec::Create({3, 2, 0, 5, 2, shape, 1}));
  const AttentionBuffers attended{Span<Bf16>(48), memory, Span<AttentionRow>(2), Span<int32_t>(5),
                                  Span<Bf16>(48)};
  EXPECT_CHECKED(attention, attended, q);
  EXPECT_CHECKED(attention, attended, cache);
  EXPECT_CHECKED(attention, attended, rows);
  EXPECT_CHECKED(attention, attended, pages);
  EXPECT_CHECKED(attention, attended, y);

  shape = {1, 2 * device().page_tokens(), 1, 8};
  EXPECT_THAT(device().Execute(Must(CacheAppendSpec::Create({3, shape})), appended),
              FailsWith("page_tokens"));
  EXPECT_THAT(device().Execute(Must(AttentionSpec::Create({3, 2, 0, 5, 2, shape, 1})), attended),
              FailsWith("page_tokens"));
}

TEST_P(RefusalTest, Sampling) {
  const auto sample = Must(SampleSpec::Create({2, 10, 9, 3}));
  const SampleBuffers sampled{Span<float>(20), Span<SampleRow>(2), Span<TokenState>(30),
                              Span<int32_t>(2)};
  EXPECT_CHECKED(sample, sampled, logits);
  EXPECT_CHECKED(sample, sampled, rows);
  EXPECT_CHECKED(sample, sampled, states);
  EXPECT_CHECKED(sample, sampled, tokens);
  const SampleBuffers masked{Span<float>(40), Span<SampleRow>(1), Span<TokenState>(40),
                             Span<int32_t>(1), Span<uint32_t>(4)};
  EXPECT_CHECKED(Must(SampleSpec::Create({1, 40, 40, 1})), masked, masks);

  const auto accept = Must(Validated<AcceptParams>::Create({2, 4, 3, 10}));
  const AcceptBuffers accepted{Span<SampleRow>(8), Span<int32_t>(8),     Span<int32_t>(8),
                               Span<int32_t>(8),   Span<TokenState>(30), Span<int32_t>(3),
                               Span<int32_t>(3),   Span<int32_t>(2),     Span<int32_t>(2)};
  EXPECT_CHECKED(accept, accepted, samples);
  EXPECT_CHECKED(accept, accepted, tokens);
  EXPECT_CHECKED(accept, accepted, ids);
  EXPECT_CHECKED(accept, accepted, sources);
  EXPECT_CHECKED(accept, accepted, states);
  EXPECT_CHECKED(accept, accepted, recent);
  EXPECT_CHECKED(accept, accepted, kept);

  const auto score = Must(ScoreSpec::Create({2, 10}));
  const ScoreBuffers scored{Span<float>(20), Span<int32_t>(2), Span<int32_t>(2),
                            Span<PositionScores>(2)};
  EXPECT_CHECKED(score, scored, logits);
  EXPECT_CHECKED(score, scored, tokens);
  EXPECT_CHECKED(score, scored, top_counts);
  EXPECT_CHECKED(score, scored, scores);
}

TEST_P(RefusalTest, Routes) {
  const Routes routes{3, 5, 2};
  const std::span<int32_t> indices = Span<int32_t>(6);
  const std::span<float> weights = Span<float>(6);
  const auto router = Must(RouterSpec::Create({routes, true, true}));
  const RouterBuffers routed{Span<float>(15), Span<float>(5), indices, weights};
  EXPECT_CHECKED(router, routed, scores);
  EXPECT_CHECKED(router, routed, scales);
  EXPECT_CHECKED(router, routed, selected);
  EXPECT_CHECKED(router, routed, routing);
  EXPECT_THAT(device().Execute(Must(RouterSpec::Create({routes})), routed), FailsWith("'scales'"));

  const auto pattern = Must(RoutePatternSpec::Create({routes, RoutePattern::kHotSet}));
  const RoutePatternBuffers patterned{indices, weights};
  EXPECT_CHECKED(pattern, patterned, selected);
  EXPECT_CHECKED(pattern, patterned, routing);

  const auto sort = Must(ExpertSortSpec::Create({{3, 4, 2}}));
  const ExpertSortBuffers sorted{indices, Span<int32_t>(5), indices, indices};
  EXPECT_CHECKED(sort, sorted, selected);
  EXPECT_CHECKED(sort, sorted, offsets);
  EXPECT_CHECKED(sort, sorted, sources);
  EXPECT_CHECKED(sort, sorted, places);

  const auto combine = Must(ExpertCombineSpec::Create({routes, 7}));
  const ExpertCombineBuffers combined{Span<float>(42), indices, weights, Span<Bf16>(21)};
  EXPECT_CHECKED(combine, combined, parts);
  EXPECT_CHECKED(combine, combined, places);
  EXPECT_CHECKED(combine, combined, routing);
  EXPECT_CHECKED(combine, combined, y);
}

TEST_P(RefusalTest, Banks) {
  const auto load = [&](const BankShape& shape) {
    const MatrixSource matrix{.shape = {shape.rows, shape.columns},
                              .random = MatrixSource::Random{1, 1}};
    return Must(device().LoadBank({std::vector(shape.experts, matrix),
                                   std::vector(shape.gated ? shape.experts : 0, matrix)}));
  };
  const auto gated = load({4, 7, 10, true}), plain = load({4, 7, 10, false});
  EXPECT_THAT(device().LoadBank({}).status(), FailsWith("experts must be positive"));
  EXPECT_THAT(device().LoadBank({{{.shape = {3, 64}}}}).status(), FailsWith("'data'"));

  const BankProduct first{{3, 4, 2}, gated->shape()}, second{{3, 4, 2}, plain->shape()};
  const std::span<int32_t> indices = Span<int32_t>(6), starts = Span<int32_t>(5);
  const std::span<std::byte> work = Span<std::byte>(6 * (4 * 7 + 2 * 64) + 256);
  const auto gate_up = Must(SelectedGateUpSpec::Create({first}));
  SelectedGateUpBuffers activated{Span<Bf16>(30), indices, gated.get(), work, Span<Bf16>(42)};
  EXPECT_CHECKED(gate_up, activated, x);
  EXPECT_CHECKED(gate_up, activated, selected);
  EXPECT_CHECKED(gate_up, activated, workspace);
  EXPECT_CHECKED(gate_up, activated, y);

  const auto reduce = Must(SelectedReduceSpec::Create({second}));
  SelectedReduceBuffers reduced{Span<Bf16>(60), indices, Span<float>(6),
                                plain.get(),    work,    Span<Bf16>(21)};
  EXPECT_CHECKED(reduce, reduced, x);
  EXPECT_CHECKED(reduce, reduced, selected);
  EXPECT_CHECKED(reduce, reduced, routing);
  EXPECT_CHECKED(reduce, reduced, workspace);
  EXPECT_CHECKED(reduce, reduced, y);

  const auto up = Must(GroupedLinearSpec::Create({first}));
  const auto down = Must(GroupedLinearSpec::Create({second}));
  GroupedLinearBuffers raised{Span<Bf16>(30), starts, indices,
                              gated.get(),    work,   Span<std::byte>(84)};
  GroupedLinearBuffers lowered{Span<Bf16>(60), starts, {}, plain.get(), work, Span<std::byte>(168)};
  EXPECT_CHECKED(up, raised, x);
  EXPECT_CHECKED(up, raised, offsets);
  EXPECT_CHECKED(up, raised, sources);
  EXPECT_CHECKED(up, raised, workspace);
  EXPECT_CHECKED(up, raised, y);
  EXPECT_CHECKED(down, lowered, x);
  EXPECT_CHECKED(down, lowered, y);
  lowered.sources = indices;
  EXPECT_THAT(device().Execute(down, lowered), FailsWith("'sources'"));
  lowered.sources = {};

  const auto expect_refused = [&](const Bank* for_gated, const Bank* for_plain) {
    activated.bank = raised.bank = for_gated;
    reduced.bank = lowered.bank = for_plain;
    EXPECT_THAT(device().Execute(gate_up, activated), FailsWith("'bank'"));
    EXPECT_THAT(device().Execute(reduce, reduced), FailsWith("'bank'"));
    EXPECT_THAT(device().Execute(up, raised), FailsWith("'bank'"));
    EXPECT_THAT(device().Execute(down, lowered), FailsWith("'bank'"));
  };
  expect_refused(nullptr, nullptr);
  expect_refused(plain.get(), gated.get());
  for (const auto& [experts, rows, columns] : {std::array{5, 7, 10}, {4, 8, 10}, {4, 7, 9}}) {
    expect_refused(load({experts, rows, columns, true}).get(),
                   load({experts, rows, columns, false}).get());
  }
}

NIBBLE_TEST_ON_EVERY_DEVICE(RefusalTest);

}  // namespace
}  // namespace nibble::test
