#include <gtest/gtest.h>

#include "kernels/cuda/matmul/plan.h"
#include "kernels/cuda/matmul/sm90/layout.h"
#include "tests/cuda/plans.h"
#include "tests/cuda/shapes.h"

namespace nibble::cuda {
namespace {

using test::SegmentsOf;

constexpr GpuLimits kH100{132, 227 << 10, 228 << 10, true, true};
constexpr TileFormat kFormats[] = {
    {Scheme::kDense, 16, 0}, {Scheme::kTable, 4, 1},    {Scheme::kTable, 4, 4},
    {Scheme::kAffine, 2, 1}, {Scheme::kAffine, 4, 1},   {Scheme::kAffine, 8, 2},
    {Scheme::kTable, 4, 2},  {Scheme::kFp8, 8, 1},      {Scheme::kZeroPoint, 8, 1},
    {Scheme::kNvfp4, 4, 4},  {Scheme::kSymmetric, 6, 4}};

std::vector<GpuLimits> Gpus() {
  std::vector<GpuLimits> gpus = {kH100};
  for (const Card& card : kOtherCards) gpus.push_back(card.limits);
  return gpus;
}

// One matrix of each format, and the mix that takes the most shared memory.
std::vector<TiledMatrix> MatricesOf(int rows, int columns) {
  const TiledMatrix::BandShape mix{RoundUp(rows, kSupertileRows), kFormats[0], kFormats[1]};
  std::vector<TiledMatrix> matrices = {TiledMatrix::OfBands({&mix, 1}, columns, /*crossed=*/true)};
  for (const TileFormat& format : kFormats)
    matrices.push_back(TiledMatrix::Of(format, rows, columns));
  return matrices;
}

void ExpectCovers(const GemvPlan& plan, int rows, int tokens, const GpuLimits&) {
  EXPECT_GE(plan.row_blocks * plan.row_tiles * kTileRows, rows);
  EXPECT_GE(plan.outputs, tokens);
  EXPECT_LE(plan.worker_threads(), kMaxGemvWorkers * 32);
  EXPECT_GE(plan.grid, plan.blocks());
}

void ExpectCovers(const MmaPlan& plan, int rows, int tokens, const GpuLimits&) {
  EXPECT_GE(plan.row_blocks * plan.row_warps * kSupertileRows, rows);
  EXPECT_GE(plan.token_blocks * plan.token_lines, tokens);
  EXPECT_LE(plan.threads(), kMaxMmaWarps * 32);
  EXPECT_GE(plan.grid, plan.blocks());
}

void ExpectCovers(const WgmmaPlan& plan, int rows, int tokens, const GpuLimits& gpu) {
  EXPECT_TRUE(gpu.wgmma);
  EXPECT_GE(plan.row_blocks * kWorkRows, rows);
  EXPECT_GE(plan.FirstToken(plan.token_blocks), tokens);
  EXPECT_LT(plan.FirstToken(plan.token_blocks - 1), tokens);
  // The token blocks are within one step of each other, but for the last one's ragged end.
  EXPECT_LT(plan.FirstToken(plan.token_blocks) - tokens, plan.narrowing);
  EXPECT_TRUE(plan.splits == 1 || plan.grid >= plan.items());
}

TEST(GemmPlan, CoversTheProductWithinEachGpusLimits) {
  const test::Shape shapes[] = {{1, 1}, {37, 80}, {576, 1536}, {4096, 14336}, {151936, 896}};
  for (const GpuLimits& gpu : Gpus()) {
    for (const auto [rows, columns] : shapes) {
      for (const TiledMatrix& matrix : MatricesOf(rows, columns)) {
        for (const int tokens : {1, 8, 9, 33, 65, 129, 257, 600, 2068, 8192}) {
          const GemmPlan plan = PlanGemm(matrix, tokens, gpu);
          SCOPED_TRACE(testing::Message()
                       << gpu.sm_count << " SMs, " << matrix.format.bits << " bits, " << rows
                       << " x " << columns << ", " << tokens << " tokens");
          EXPECT_LE(SegmentsOf(plan), matrix.column_tiles());
          const auto check = [&, all_rows = rows](const auto& typed) {
            ExpectCovers(typed, all_rows, tokens, gpu);
            EXPECT_LE(typed.shared_bytes, gpu.block_shared_bytes);
          };
          std::visit(check, plan);
        }
      }
    }
  }
}

TEST(GemmPlan, SelectedAndGroupedKernelsSumInTheSameOrderOnEveryGpu) {
  for (const GpuLimits& gpu : Gpus()) {
    for (const auto [rows, columns] :
         {test::Shape{1536, 2048}, {2048, 768}, {4096, 14336}, {5, 7}}) {
      for (const TiledMatrix& matrix : MatricesOf(rows, columns)) {
        for (const int tokens : {1, 2, 9, 32}) {
          const auto plan = [&](Routed routed) {
            return PlanExperts(matrix, {routed, tokens, 8, 128, true}, gpu).value();
          };
          EXPECT_EQ(SegmentsOf(plan(Routed::kSelected)), SegmentsOf(plan(Routed::kGrouped)));
          EXPECT_EQ(SegmentsOf(plan(Routed::kReduced)), SegmentsOf(plan(Routed::kGrouped)));
        }
        EXPECT_TRUE(PlanExperts(matrix, {Routed::kGrouped, 8192, 8, 8, false}, gpu).has_value());
      }
    }
  }
}

TEST(GemmPlan, DeterministicSegmentsDependOnlyOnTheMatrix) {
  for (GpuLimits gpu : Gpus()) {
    gpu.deterministic = true;
    for (const auto [rows, columns] :
         {test::Shape{1536, 2048}, {2048, 768}, {4096, 14336}, {5, 7}}) {
      for (const TiledMatrix& matrix : MatricesOf(rows, columns)) {
        const int dense = SegmentsOf(PlanGemm(matrix, 1, gpu));
        const int routed =
            SegmentsOf(PlanExperts(matrix, {Routed::kSelected, 1, 8, 128, true}, gpu).value());
        for (const int tokens : {2, 9, 32, 33, 129, 8192}) {
          const GemmPlan plan = PlanGemm(matrix, tokens, gpu);
          EXPECT_EQ(SegmentsOf(plan), dense);
          EXPECT_TRUE(test::SumsLeftToRight(plan));
          const ExpertWork work{Routed::kGrouped, tokens, 8, 128, tokens <= 32};
          EXPECT_EQ(SegmentsOf(PlanExperts(matrix, work, gpu).value()), routed);
        }
      }
    }
  }
}

TEST(GemmPlan, DecodeOnAnH100FillsEveryMultiprocessorInOneWave) {
  for (const auto [rows, columns] : test::kLlama8bProjections) {
    for (const int tokens : {1, 8, 32}) {
      const GemmPlan plan =
          PlanGemm(TiledMatrix::Of({Scheme::kTable, 4, 1}, rows, columns), tokens, kH100);
      const auto [grid, shared_bytes] = std::visit(
          [](const auto& typed) { return std::pair(typed.grid, typed.shared_bytes); }, plan);
      EXPECT_LE(grid, 2 * kH100.sm_count);
      EXPECT_GE(grid, kH100.sm_count) << rows << " x " << columns << ", " << tokens;
      EXPECT_EQ(shared_bytes, kH100.half_shared_bytes());
    }
  }
}

}  // namespace
}  // namespace nibble::cuda
