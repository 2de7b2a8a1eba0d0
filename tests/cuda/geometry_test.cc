// Small shapes select few of the launch geometries, so these tests go through the others.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <vector>

#include "kernels/cuda/device/cuda_device.h"
#include "kernels/reference/linear.h"
#include "tests/cuda/plans.h"
#include "tests/cuda/shapes.h"
#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"
#include "tests/kernels/support/experts.h"
#include "tests/kernels/support/random.h"

namespace nibble::cuda {
namespace {

using test::Buffer;
using test::Must;
using test::RandomMatrix;
using test::Storage;

constexpr Bf16 kPoison{0xffa5};

class Geometry : public test::GpuTest {
 protected:
  CudaDevice& gpu() { return static_cast<CudaDevice&>(device()); }

  // Runs every `step`th candidate for the GPU's limits, or for `limits`.
  void CheckCandidates(const Storage& storage, test::Shape shape, int tokens, size_t step,
                       const GpuLimits& limits) {
    const RandomMatrix stored(storage, shape.rows, shape.columns, random_);
    const auto matrix = Must(gpu().Load(stored.source()));
    const std::vector<Bf16> input = random_.Bf16s(tokens * shape.columns);
    const reference::Values wanted =
        reference::Linear({tokens, matrix->shape(), false, FloatType::kF32}, input,
                          reference::Weights(stored.source()), {});
    const Buffer<Bf16> x(gpu(), input);
    const TiledMatrix& tiles = CudaMatrix::TilesOf(*matrix);
    const std::vector<GemmPlan> plans = GemmCandidates(tiles, tokens, limits);
    ASSERT_FALSE(plans.empty());
    std::map<int, std::vector<float>> by_segments;
    for (size_t i = 0; i < plans.size(); i += step) {
      const GemmPlan& plan = plans[i];
      SCOPED_TRACE(testing::Message()
                   << storage.name() << ", " << tokens << " tokens, " << Describe(plan));
      const std::vector<float> y = Multiply(tiles, x, tokens, plan);
      ASSERT_TRUE(test::Matches(y, wanted, shape.rows));
      if (!test::SumsLeftToRight(plan)) continue;
      ASSERT_TRUE(by_segments.try_emplace(test::SegmentsOf(plan), y).first->second == y);
    }
  }

  // In deterministic mode, the first token must get the same bits beside any others.
  void CheckOneOrder(const Storage& storage, test::Shape shape, GpuLimits limits) {
    limits.deterministic = true;
    const RandomMatrix stored(storage, shape.rows, shape.columns, random_);
    const auto matrix = Must(gpu().Load(stored.source()));
    const TiledMatrix& tiles = CudaMatrix::TilesOf(*matrix);
    const Buffer<Bf16> x(gpu(), random_.Bf16s(size_t{2100} * shape.columns));
    const std::vector<float> alone = Multiply(tiles, x, 1, PlanGemm(tiles, 1, limits));
    for (const int tokens : {2, 9, 17, 40, 128, 300, 2100}) {
      const std::vector<float> y = Multiply(tiles, x, tokens, PlanGemm(tiles, tokens, limits));
      EXPECT_TRUE(std::ranges::equal(alone, std::span(y).first(alone.size())))
          << shape.rows << " x " << shape.columns << ", " << tokens << " tokens";
    }
  }

  // Compares some rows, for some tokens, with the reference; the rest must have been written.
  void CheckSample(const Storage& storage, test::Shape shape,
                   const std::vector<int>& token_counts) {
    const size_t rows = shape.rows, columns = shape.columns;
    const RandomMatrix stored(storage, shape.rows, shape.columns, random_);
    const auto matrix = Must(gpu().Load(stored.source()));
    for (const int tokens : token_counts) {
      const std::vector<Bf16> input = random_.Bf16s(tokens * columns);
      const Buffer<Bf16> x(gpu(), input), y(gpu(), tokens * rows);
      const auto spec = Must(LinearSpec::Create({tokens, matrix->shape()}));
      Must(gpu().Execute(gpu().Compile(spec), {x, matrix.get(), {}, y.bytes()}));
      const std::vector<Bf16> output = y.Read();
      ASSERT_TRUE(test::IsPoison(kPoison));
      EXPECT_EQ(std::count(output.data(), output.data() + output.size(), kPoison), 0);
      for (int i = 0; i < 200; ++i) {
        const size_t row = i == 0 ? rows - 1 : random_.Below(shape.rows);
        const size_t token = i == 0 ? tokens - 1 : random_.Below(tokens);
        const MatrixSource one = RowOf(stored.source(), row);
        const reference::Values wanted =
            reference::Linear({1, one.shape}, std::span(input).subspan(token * columns, columns),
                              reference::Weights(one), {});
        ASSERT_TRUE(test::Matches(std::span(output).subspan(token * rows + row, 1), wanted, 1))
            << storage.name() << " " << rows << " x " << columns << ", row " << row << ", token "
            << token << " of " << tokens;
      }
    }
  }

 private:
  std::vector<float> Multiply(const TiledMatrix& tiles, const Buffer<Bf16>& x, int tokens,
                              const GemmPlan& plan) {
    const Buffer<float> y(gpu(), static_cast<size_t>(tokens) * tiles.rows);
    const Gemm gemm = Gemm::Of(tiles, x.span().data(), tokens, Epilogue::Store(y.span().data()));
    Must(ToStatus(LaunchGemm(gpu().queue(), gemm, plan), "launch"));
    return y.Read();
  }

  static MatrixSource RowOf(MatrixSource source, size_t row) {
    if (source.scale_rows > 1) {
      const size_t row_bytes = source.scales.size() / CeilDiv(source.shape.rows, source.scale_rows);
      source.scales = source.scales.subspan(row / source.scale_rows * row_bytes, row_bytes);
    }
    for (auto* view : {&source.data, &source.scales, &source.biases}) {
      if (view == &source.scales && source.scale_rows > 1) continue;
      const size_t row_bytes = view->size() / source.shape.rows;
      *view = view->subspan(row * row_bytes, row_bytes);
    }
    source.shape.rows = 1;
    return source;
  }

  test::Random random_;
};

const Storage kNf4{WeightFormat::Table()}, kAffine4{WeightFormat::Affine()};
const Storage kFp8 = Storage::Bytes(WeightFormat::Fp8(0));

TEST_F(Geometry, SomeCandidatesMatchTheReference) {
  for (const int tokens : {1, 7, 20}) {
    CheckCandidates(kNf4, {100, 704}, tokens, 5, gpu().queue().limits);
  }
}

TEST_F(Geometry, LargeEveryCandidateMatchesTheReference) {
  for (const Storage& storage : {kNf4, kAffine4, Storage{WeightFormat::Dense()}, kFp8,
                                 Storage::Nvfp4(), Storage::Gguf(GgufType::kQ80)}) {
    for (const int tokens : {1, 5, 13, 32, 50, 140, 500}) {
      CheckCandidates(storage, {tokens < 8 ? 530 : 270, 2240}, tokens, 1, gpu().queue().limits);
    }
  }
}

TEST_F(Geometry, LargeCandidatesOfAGpuWithLittleSharedMemoryMatchTheReference) {
  for (const int tokens : {1, 32, 140}) {
    CheckCandidates(kNf4, {270, 1088}, tokens, 1, kL4Limits);
  }
}

TEST_F(Geometry, LargeDeterministicPlansGiveATokenTheSameBitsInAnyBatch) {
  for (const GpuLimits& limits : {gpu().queue().limits, kL4Limits}) {
    CheckOneOrder(kNf4, {4096, 4096}, limits);
    CheckOneOrder(kFp8, {4096, 4096}, limits);
    CheckOneOrder(Storage::Gguf(GgufType::kQ5K), {4096, 1024}, limits);
    CheckOneOrder(kAffine4, {28672, 512}, limits);
    CheckOneOrder({WeightFormat::Dense()}, {300, 704}, limits);
    for (const test::Shape shape : test::kQwen30bProjections)
      CheckOneOrder(kAffine4, shape, limits);
  }
}

TEST_F(Geometry, LargeMixtureShapesMatchTheReference) {
  for (const Storage& storage : {kNf4, kAffine4, Storage{WeightFormat::Dense()}}) {
    for (const test::Shape shape : test::kQwen30bProjections)
      CheckSample(storage, shape, {1, 8, 32, 128, 2048, 4096});
  }
}

TEST_F(Geometry, LargeExpertShapesMatchTheReference) {
  for (const Storage& storage : {kNf4, kAffine4}) {
    test::TestBank gate_up(gpu(), {{storage}, {storage}}, 128, 768, 2048);
    test::TestBank down(gpu(), {{storage}}, 128, 2048, 768);
    for (const int tokens : {1, 8, 32, 128, 2048, 4096}) {
      gate_up.CheckEnds(tokens, 8);
      down.CheckEnds(tokens, 8);
    }
  }
}

TEST_F(Geometry, LargeHeadsMatchTheReference) {
  for (const test::Shape shape : {test::kLlama8bHead, test::kQwen30bHead}) {
    CheckSample(kAffine4, shape, {1, 8, 32, 128});
    CheckSample({WeightFormat::Dense()}, shape, {1, 8, 32, 128});
  }
}

// Each cell of `cuda_bench --table`.
class TimedFormat : public Geometry, public testing::WithParamInterface<int> {};

const Storage kTimed[] = {kNf4,
                          kAffine4,
                          {WeightFormat::Affine(2)},
                          {WeightFormat::Affine(3)},
                          {WeightFormat::Affine(5)},
                          {WeightFormat::Affine(6)},
                          {WeightFormat::Affine(8)},
                          {WeightFormat::Dense()},
                          kFp8,
                          Storage::Bytes(WeightFormat::Fp8(128), 128),
                          Storage::Nvfp4(),
                          Storage::Gguf(GgufType::kQ4K),
                          Storage::Gguf(GgufType::kQ5K),
                          Storage::Gguf(GgufType::kQ6K),
                          Storage::Gguf(GgufType::kQ80)};

TEST_P(TimedFormat, LargeShapesMatchTheReference) {
  for (const test::Shape shape : test::kLlama8bProjections) {
    CheckSample(kTimed[GetParam()], shape, {1, 8, 32, 128, 512, 2048, 4096, 8192});
  }
}

INSTANTIATE_TEST_SUITE_P(, TimedFormat, testing::Range<int>(0, std::size(kTimed)));

}  // namespace
}  // namespace nibble::cuda
