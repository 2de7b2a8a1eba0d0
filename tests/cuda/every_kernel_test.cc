// Runs every instantiation of the three matrix kernels on one small product, with and without
// split-K. This is their case for compute-sanitizer, under which the other tests of products take
// too long.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kernels/cuda/device/cuda_device.h"
#include "kernels/cuda/matmul/plan.h"
#include "kernels/reference/linear.h"
#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"
#include "tests/kernels/support/random.h"

namespace nibble::cuda {
namespace {

using test::Buffer;
using test::Must;

// The rows end inside a tile, and without split-K the columns take each ring past its first round.
constexpr int kRows = 150, kColumns = 19 * kTileColumns;
// These select 16, 8, 4, 2 and 1 token tiles.
constexpr int kTokenCounts[] = {70, 40, 20, 12, 1};

struct Format {
  const char* name;
  test::Storage storage;
  int columns = kColumns;
  // If there is a second part, the first has kBandRows, and so has the second if they are paired.
  std::optional<test::Storage> second;
  RowOrder order;
};

struct Product {
  int tokens;
  GemmPlan plan;
};

// Plans with the same key run the same code. A key is empty if the plan has a single warp along the
// rows, since such a block has few races to find.
std::string KeyOf(const GemvPlan& plan) {
  if (plan.row_warps == 1) return "";
  return absl::StrCat("gemv ", plan.stages, plan.column_warps > 1 ? " warps" : "");
}
std::string KeyOf(const MmaPlan& plan) {
  if (plan.row_warps == 1) return "";
  const char* split_k = plan.splits > 1 ? " blocks" : plan.column_warps > 1 ? " warps" : "";
  return absl::StrCat("mma ", plan.token_tiles, split_k);
}
std::string KeyOf(const WgmmaPlan& plan) {
  return absl::StrCat("wgmma ", static_cast<int>(plan.size), plan.splits > 1 ? " blocks" : "",
                      plan.cluster > 1 ? " pairs" : "");
}

std::map<std::string, Product> OneProductForEachKey(const TiledMatrix& matrix, GpuLimits limits) {
  // With few SMs, a block has several tiles of a small matrix, and blocks that wait for each other
  // are all resident even when a sanitizer has enlarged them.
  limits.sm_count = 4;
  std::map<std::string, Product> products;
  const auto add = [&](int tokens, const GemmPlan& plan) {
    products.try_emplace(std::visit([](const auto& typed) { return KeyOf(typed); }, plan),
                         Product{tokens, plan});
  };
  for (const int tokens : kTokenCounts) {
    for (const GemmPlan& plan : GemmCandidates(matrix, tokens, limits)) add(tokens, plan);
  }
  // A GEMV's plan has the deepest ring that fits, and only long rows leave it a shallow one.
  for (GemvPlan plan : GemvCandidates(matrix, {Routed::kNo, 1}, 0, limits)) {
    for (const int stages : kGemvStages) {
      plan.stages = std::min(plan.stages, stages);
      add(1, plan);
    }
  }
  products.erase("");
  return products;
}

class EveryMatrixKernel : public test::GpuTest, public testing::WithParamInterface<Format> {};

TEST_P(EveryMatrixKernel, MatchesTheReference) {
  auto& gpu = static_cast<CudaDevice&>(device());
  const auto& [name, storage, least_columns, second, order] = GetParam();
  const int columns = storage.FitColumns(least_columns),
            most_tokens = std::ranges::max(kTokenCounts);
  const int rows = order.kind == RowOrder::Kind::kPairedParts ? 2 * kBandRows : kRows;
  const size_t pitch = RoundUp(columns, kTileColumns);
  test::Random random;
  std::vector<test::RandomMatrix> parts;
  parts.emplace_back(storage, second ? kBandRows : rows, columns, random);
  if (second) parts.emplace_back(*second, rows - kBandRows, columns, random);
  std::vector<MatrixSource> sources;
  reference::Values joined, weights;
  for (const test::RandomMatrix& part : parts) {
    std::ranges::copy(reference::Weights(sources.emplace_back(part.source())),
                      std::back_inserter(joined));
  }
  for (int row = 0; row < rows; ++row) {
    std::copy_n(&joined[order.Source(row, rows) * columns], columns, std::back_inserter(weights));
  }
  const auto matrix = Must(gpu.LoadStacked(sources, order));
  const std::vector<Bf16> input = random.Bf16s(static_cast<size_t>(most_tokens) * columns);
  const reference::Values wanted =
      reference::Linear({most_tokens, matrix->shape(), false, FloatType::kF32}, input, weights, {});

  const TiledMatrix& tiles = CudaMatrix::TilesOf(*matrix);
  const auto products = OneProductForEachKey(tiles, gpu.queue().limits);
  ASSERT_FALSE(products.empty());
  for (const auto& [key, product] : products) {
    const size_t tokens = product.tokens;
    std::vector<Bf16> padded(tokens * pitch);
    for (size_t token = 0; token < tokens; ++token) {
      std::copy_n(&input[token * columns], columns, &padded[token * pitch]);
    }
    const Buffer<Bf16> x(gpu, padded);
    const Buffer<float> y(gpu, tokens * rows);
    const Gemm gemm =
        Gemm::Of(tiles, x.span().data(), product.tokens, Epilogue::Store(y.span().data()));
    Must(ToStatus(LaunchGemm(gpu.queue(), gemm, product.plan), "launch"));
    const reference::Values of_tokens(wanted.data(), wanted.data() + tokens * rows);
    EXPECT_TRUE(test::Matches(y.Read(), of_tokens, rows))
        << tokens << " tokens, " << Describe(product.plan);
  }
}

using test::Storage;
using enum GgufType;

// There is one for each row of kOwnKernelFormats and of kMixedLoops.
const Format kFormats[] = {
    {"OwnDense", {WeightFormat::Dense()}},
    {"OwnTable64", {WeightFormat::Table(64)}},
    {"OwnTable32", {WeightFormat::Table(32)}},
    {"OwnAffine4Of64", {WeightFormat::Affine(4, 64)}},
    {"OwnAffine4Of32", {WeightFormat::Affine(4, 32)}},
    {"OwnZeroPoint4", {.format = WeightFormat::ZeroPoint(4, 64), .layout = Layout::kCompressed}},
    {"OwnQ6K", Storage::Gguf(kQ6K)},
    {"OwnFp8ByRow", Storage::Bytes(WeightFormat::Fp8(0))},
    {"OwnFp8ByBlock", Storage::Bytes(WeightFormat::Fp8(128), 128)},
    {"OwnNvfp4", Storage::Nvfp4()},
    {"TableAcrossRows", {WeightFormat::Table(64)}, kColumns - 16},
    {"Affine2", {WeightFormat::Affine(2, 64)}},
    {"Affine3", {WeightFormat::Affine(3, 32)}},
    {"Affine5", {WeightFormat::Affine(5, 64)}},
    {"Affine6", {WeightFormat::Affine(6, 32)}},
    {"Affine8", {WeightFormat::Affine(8, 64)}},
    {"ZeroPoint4Of32", {.format = WeightFormat::ZeroPoint(4, 32), .layout = Layout::kCompressed}},
    {"ZeroPoint8", {.format = WeightFormat::ZeroPoint(8, 32), .layout = Layout::kCompressed}},
    {"Q2K", Storage::Gguf(kQ2K)},
    {"Q3K", Storage::Gguf(kQ3K)},
    {"Q80", Storage::Gguf(kQ80)},
    {"Int8", Storage::Bytes(WeightFormat::Symmetric(8, 0))},
    {"Mxfp8", {.format = WeightFormat::Fp8(32), .layout = Layout::kBytesE8m0}},
    {"BandsOfQ4KAndQ6K", Storage::Gguf(kQ4K), kColumns, Storage::Gguf(kQ6K)},
    {"BandsOfFp8AndDense", Storage::Bytes(WeightFormat::Fp8(0)), kColumns, Storage()},
    {"CrossedIq4AndNvfp4",
     Storage::Gguf(kIq4Xs),
     kColumns,
     Storage::Nvfp4(),
     {RowOrder::Kind::kPairedParts}},
};
INSTANTIATE_TEST_SUITE_P(, EveryMatrixKernel, testing::ValuesIn(kFormats),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace nibble::cuda
