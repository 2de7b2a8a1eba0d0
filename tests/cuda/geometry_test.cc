// Small shapes select few of the launch geometries, so these tests go through the others.
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "kernels/cuda/cuda_device.h"
#include "kernels/reference/linear.h"
#include "tests/cuda/shapes.h"
#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"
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
    for (size_t i = 0; i < plans.size(); i += step) {
      const Buffer<float> y(gpu(), wanted.size());
      const Gemm gemm{tiles, x.span().data(), tokens, {}, {Epilogue::Kind::kF32, y.span().data()}};
      ASSERT_EQ(LaunchGemm(gpu().queue(), gemm, plans[i]), cudaSuccess);
      ASSERT_TRUE(test::Matches(y.Read(), wanted, shape.rows))
          << storage.name() << ", " << tokens << " tokens, warps " << plans[i].row_warps << " x "
          << plans[i].column_warps << ", splits " << plans[i].splits;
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
  static MatrixSource RowOf(MatrixSource source, size_t row) {
    for (auto* view : {&source.data, &source.scales, &source.biases}) {
      const size_t row_bytes = view->size() / source.shape.rows;
      *view = view->subspan(row * row_bytes, row_bytes);
    }
    source.shape.rows = 1;
    return source;
  }

  test::Random random_;
};

const Storage kNf4{WeightFormat::Table()}, kAffine4{WeightFormat::Affine()};

TEST_F(Geometry, SomeCandidatesMatchTheReference) {
  for (const int tokens : {1, 7, 20}) {
    CheckCandidates(kNf4, {100, 704}, tokens, 5, gpu().queue().limits);
  }
}

TEST_F(Geometry, LargeEveryCandidateMatchesTheReference) {
  for (const Storage& storage : {kNf4, kAffine4, Storage{WeightFormat::Dense()}}) {
    for (const int tokens : {1, 5, 13, 32, 50, 140}) {
      CheckCandidates(storage, {tokens < 8 ? 530 : 270, 2240}, tokens, 1, gpu().queue().limits);
    }
  }
}

TEST_F(Geometry, LargeCandidatesOfAGpuWithLittleSharedMemoryMatchTheReference) {
  for (const int tokens : {1, 32, 140}) {
    CheckCandidates(kNf4, {270, 1088}, tokens, 1, {58, 99 << 10, 100 << 10, false});
  }
}

TEST_F(Geometry, LargeTimedShapesMatchTheReference) {
  for (const Storage& storage : {kNf4, kAffine4}) {
    for (const test::Shape shape : test::kLlama8bProjections) {
      CheckSample(storage, shape, {1, 8, 32, 4096});
    }
  }
  CheckSample(kAffine4, test::kLlama8bHead, {1, 8, 32});
  CheckSample({WeightFormat::Dense()}, test::kLlama8bHead, {1, 8, 32});
}

}  // namespace
}  // namespace nibble::cuda
