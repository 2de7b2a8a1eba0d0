// Products whose inputs are rounded to FP8, against the same rounding in fp64.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cuda/fused/fused.h"
#include "kernels/cuda/matmul/round_input.h"
#include "kernels/reference/linear.h"
#include "kernels/spec/small_floats.h"
#include "tests/cuda/shapes.h"
#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"
#include "tests/kernels/support/random.h"

namespace nibble::cuda {
namespace {

using test::Buffer;
using test::Must;
using test::Storage;

const Storage kByRow = Storage::Bytes(WeightFormat::Fp8(0)),
              kByBlock = Storage::Bytes(WeightFormat::Fp8(128), 128);

std::vector<double> Rounded(std::span<const Bf16> x) {
  float most = 0x1p-100f;
  for (const Bf16 value : x) most = std::max(most, std::fabs(ToFloat(value)));
  std::vector<double> rounded;
  for (const Bf16 value : x)
    rounded.push_back(double{FromE4M3(ToE4M3(ToFloat(value) * (kMaxE4M3 / most)))} * most /
                      kMaxE4M3);
  return rounded;
}

// The tensor cores cut a step's terms and partial sums to 14 bits, counted from the largest.
reference::Expected Product(const std::vector<double>& x, const reference::Expected* weights) {
  reference::Expected total;
  for (size_t first = 0; first < x.size(); first += kFp8StepColumns) {
    double sum = 0, most = 0, weight_errors = 0;
    for (size_t i = first; i < std::min(first + kFp8StepColumns, x.size()); ++i) {
      sum += x[i] * weights[i].value;
      most = std::max({most, std::fabs(sum), std::fabs(x[i] * weights[i].value)});
      weight_errors += std::pow(x[i] * weights[i].tolerance, 2);
    }
    total.value += sum;
    total.tolerance += kFp8StepColumns * 0x1p-14 * most + std::sqrt(weight_errors);
  }
  return reference::RoundedToBf16(total);
}

class Fp8Inputs : public testing::Test {
 protected:
  void SetUp() override {
    const auto* plain = static_cast<CudaDevice*>(test::DeviceOrSkip("cuda"));
    if (plain == nullptr) return;
    if (!plain->queue().limits.wgmma) GTEST_SKIP() << "it needs wgmma";
    device_ = test::DeviceOrSkip("cuda_fp8");
  }
  CudaDevice& gpu() { return static_cast<CudaDevice&>(*device_); }

  // Tokens differ in size, and the second is all zeros.
  std::vector<Bf16> RandomTokens(int tokens, int columns) {
    std::vector<Bf16> x;
    for (int token = 0; token < tokens; ++token) {
      std::ranges::copy(random_.Bf16s(columns, token == 1 ? 0 : random_.Uniform(0.1f, 10)),
                        std::back_inserter(x));
    }
    return x;
  }

  // Every `step`th element of x W^T.
  struct Sample {
    Sample(std::span<const Bf16> x, const reference::Values& weights, size_t columns,
           size_t every = 1)
        : rows(weights.size() / columns), step(every) {
      std::vector<double> rounded;
      for (size_t i = 0; i < x.size() / columns * rows; i += step) {
        if (i % rows < step) rounded = Rounded(x.subspan(i / rows * columns, columns));
        wanted.push_back(Product(rounded, &weights[i % rows * columns]));
      }
    }

    void Check(const std::vector<Bf16>& y) const {
      std::vector<Bf16> sampled;
      for (size_t i = 0; i < y.size(); i += step) sampled.push_back(y[i]);
      EXPECT_TRUE(test::Matches(sampled, wanted, rows));
    }

    size_t rows, step;
    reference::Values wanted;
  };

  void CheckPlans(const Storage& storage, test::Shape shape, int tokens, size_t step) {
    const test::RandomMatrix stored(storage, shape.rows, shape.columns, random_);
    const auto matrix = Must(gpu().Load(stored.source()));
    const TiledMatrix& tiles = CudaMatrix::TilesOf(*matrix);
    ASSERT_TRUE(tiles.takes_fp8_inputs);
    const reference::Values weights = reference::Weights(stored.source());
    const std::vector<Bf16> input = RandomTokens(tokens, shape.columns);
    const Buffer<Bf16> x(gpu(), input),
        copy(gpu(), static_cast<size_t>(tokens) * Fp8Pitch(tiles) / 2);
    const Sample sample(input, weights, shape.columns, step);
    GpuLimits limits = gpu().queue().limits;
    limits.sm_count = 4;
    const std::vector<WgmmaPlan> plans = WgmmaCandidates(tiles, tokens, 0, limits, /*fp8=*/true);
    ASSERT_FALSE(plans.empty());
    for (const WgmmaPlan& plan : plans) {
      SCOPED_TRACE(storage.name() + ", " + Describe(plan));
      const Buffer<Bf16> y(gpu(), static_cast<size_t>(tokens) * shape.rows);
      Gemm gemm = Gemm::Of(tiles, x.span().data(), tokens, Epilogue::Store(y.span().data()));
      Must(ToStatus(LaunchRoundToFp8(gpu().queue(), gemm, copy.span().data()), "round"));
      Must(ToStatus(LaunchGemm(gpu().queue(), gemm, plan), "launch"));
      sample.Check(y.Read());
    }
  }

  std::vector<Bf16> Linear(const MatrixSource& source, const std::vector<Bf16>& input) {
    const auto matrix = Must(gpu().Load(source));
    const int tokens = std::ssize(input) / source.shape.columns;
    const Buffer<Bf16> x(gpu(), input), y(gpu(), static_cast<size_t>(tokens) * source.shape.rows);
    Must(gpu().Execute(gpu().Compile(Must(LinearSpec::Create({tokens, matrix->shape()}))),
                       {x, matrix.get(), {}, y.bytes()}));
    return y.Read();
  }

  Device* device_ = nullptr;
  test::Random random_;
};

TEST_F(Fp8Inputs, EachKernel) {
  CheckPlans(kByRow, {150, 13 * kTileColumns}, 140, 1);
  CheckPlans(kByBlock, {150, 6 * kFp8StepColumns}, 140, 1);
  CheckPlans(kByRow, {16, 260 * kTileColumns}, 3, 1);
}

TEST_F(Fp8Inputs, EveryWidth) {
  for (int tokens = 30; tokens <= 256; tokens += 32) CheckPlans(kByBlock, {256, 256}, tokens, 7);
  CheckPlans(kByRow, {520, 64}, 700, 7);
}

TEST_F(Fp8Inputs, LargeBenchmarkShapes) {
  for (const test::Shape shape :
       {test::Shape{6144, 4096}, {4096, 4096}, {28672, 4096}, {4096, 14336}}) {
    const test::RandomMatrix stored(kByRow, shape.rows, shape.columns, random_);
    const reference::Values weights = reference::Weights(stored.source());
    for (const int tokens : {128, 256, 2048}) {
      const std::vector<Bf16> x = RandomTokens(tokens, shape.columns);
      Sample(x, weights, shape.columns, 8 * tokens + 1).Check(Linear(stored.source(), x));
    }
  }
}

// With 14 bits throughout, a sum would stop growing long before the last of these terms.
TEST_F(Fp8Inputs, ALongSumKeepsItsSmallTerms) {
  constexpr int kRows = 16 * 132 * 8, kColumns = 8192, kTokens = 256;
  const std::vector<Bf16> ones(size_t{kRows} * kColumns, ToBf16(1));
  const MatrixSource source{.shape = {kRows, kColumns},
                            .data = std::as_bytes(std::span(ones)),
                            .quantize = MatrixSource::Quantize::kFp8};
  std::vector<Bf16> x(kTokens * kColumns, ToBf16(0.125f));
  for (int token = 0; token < kTokens; ++token) std::fill_n(&x[token * kColumns], 16, ToBf16(448));
  const std::vector<Bf16> y = Linear(source, x);
  EXPECT_EQ(std::ranges::count(y, ToBf16(16 * 448 + (kColumns - 16) * 0.125f)), y.size());
}

TEST_F(Fp8Inputs, SmallStepsAndOtherFormatsKeepTheirInputs) {
  for (const auto& [storage, tokens] :
       {std::pair{kByRow, 20}, {Storage::Bytes(WeightFormat::Fp8(64)), 200}}) {
    const test::RandomMatrix stored(storage, 64, 256, random_);
    const std::vector<Bf16> x = RandomTokens(tokens, 256);
    EXPECT_TRUE(test::Matches(Linear(stored.source(), x),
                              reference::Linear({tokens, stored.source().shape}, x,
                                                reference::Weights(stored.source()), {}),
                              64));
  }
}

TEST_F(Fp8Inputs, TheRoundingFinishesADeferredNorm) {
  constexpr int kTokens = 200, kColumns = 320, kRows = 96;
  const test::RandomMatrix stored(kByRow, kRows, kColumns, random_);
  const auto matrix = Must(gpu().Load(stored.source()));
  const std::vector<Bf16> input = RandomTokens(kTokens, kColumns);
  // These squares give every token the norm scale 1 / 4.
  const Buffer<Bf16> x(gpu(), input), y(gpu(), kTokens * kRows);
  const Buffer<float> squares(
      gpu(), std::vector<float>(input.size() / kColumnsPerSquare, 16 * kColumnsPerSquare));
  Must(ProjectNormed(gpu(), Must(LinearSpec::Create({kTokens, matrix->shape()})),
                     {{x, squares}, 0, {matrix.get()}}, y));
  std::vector<Bf16> results = y.Read();
  for (Bf16& value : results) value = ToBf16(4 * ToFloat(value));
  Sample(input, reference::Weights(stored.source()), kColumns).Check(results);
}

TEST_F(Fp8Inputs, Experts) {
  constexpr int kColumns = 384, kRows = 160;
  const Routes routes{400, 3, 1};
  const std::vector<int32_t> starts = {0, 290, 290, routes.tokens};
  std::vector<test::RandomMatrix> experts;
  BankSource source;
  for (int i = 0; i < routes.experts; ++i)
    source.experts.push_back(experts.emplace_back(kByBlock, kRows, kColumns, random_).source());
  const auto bank = Must(gpu().LoadBank(source));
  const GroupedLinearParams params{{routes, bank->shape()}};
  const std::vector<Bf16> input = RandomTokens(routes.tokens, kColumns);
  const Buffer<Bf16> x(gpu(), input);
  const Buffer<int32_t> offsets(gpu(), starts);
  const Buffer<float> workspace(gpu(), params.workspace_bytes() / sizeof(float)),
      y(gpu(), routes.tokens * kRows);
  Must(Execute(gpu(), params,
               GroupedLinearBuffers{x, offsets, {}, bank.get(), workspace.bytes(), y.bytes()}));
  const std::vector<float> parts = y.Read();
  for (int i = 0; i < routes.experts; ++i) {
    std::vector<Bf16> own;
    for (int at = starts[i] * kRows; at < starts[i + 1] * kRows; ++at)
      own.push_back(ToBf16(parts[at]));
    const auto own_input =
        std::span(input).subspan(starts[i] * kColumns, own.size() / kRows * kColumns);
    if (!own.empty()) Sample(own_input, reference::Weights(source.experts[i]), kColumns).Check(own);
  }
}

}  // namespace
}  // namespace nibble::cuda
