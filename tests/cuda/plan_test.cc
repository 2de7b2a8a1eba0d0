#include <gtest/gtest.h>

#include "kernels/cuda/matmul/gemm_plan.h"
#include "kernels/cuda/matmul/gemv/gemv_plan.h"
#include "tests/cuda/shapes.h"

namespace nibble::cuda {
namespace {

constexpr GpuLimits kH100{132, 227 << 10, 228 << 10, true, true};
constexpr GpuLimits kA100{108, 163 << 10, 164 << 10, false};

constexpr GpuLimits kRtx5090{170, 99 << 10, 100 << 10, true};
constexpr TileFormat kFormats[] = {
    {Rule::kDense, 16, 0}, {Rule::kTable, 4, 1},  {Rule::kTable, 4, 4}, {Rule::kAffine, 2, 1},
    {Rule::kAffine, 4, 1}, {Rule::kAffine, 8, 2}, {Rule::kTable, 4, 2}, {Rule::kZeroPoint, 8, 1}};

TEST(GemmPlan, CoversTheProductWithinEachGpusLimits) {
  const test::Shape shapes[] = {{1, 1}, {37, 80}, {576, 1536}, {4096, 14336}, {151936, 896}};
  for (const GpuLimits& gpu : {kH100, kA100, kL4Limits, kRtx5090}) {
    for (const TileFormat& format : kFormats) {
      for (const auto [rows, columns] : shapes) {
        for (const int tokens : {1, 8, 9, 33, 65, 129, 8192}) {
          const TiledMatrix matrix{nullptr, format, rows, columns};
          const GemmPlan plan = PlanGemm(matrix, tokens, gpu);
          SCOPED_TRACE(testing::Message()
                       << gpu.sm_count << " multiprocessors, " << format.bits << " bits, " << rows
                       << " x " << columns << ", " << tokens << " tokens");
          const bool vector = plan.kind == GemmKind::kVector;
          EXPECT_GE(
              plan.row_blocks * (vector ? plan.row_tiles * kTileRows : plan.row_warps * kUnitRows),
              rows);
          EXPECT_GE(plan.token_blocks * plan.token_lines, tokens);
          EXPECT_LE(plan.segments, matrix.column_tiles());
          EXPECT_LE(plan.threads(), (vector ? kMaxGemvWarps : kMaxWarps) * 32);
          EXPECT_LE(plan.shared_bytes, gpu.block_shared_bytes);
          EXPECT_TRUE(gpu.wgmma || vector || plan.kind == GemmKind::kMma);
          if (plan.kind == GemmKind::kMma || vector || plan.splits > 1) {
            EXPECT_GE(plan.grid, plan.blocks());
          }
        }
      }
    }
  }
}

TEST(GemmPlan, SelectedAndGroupedKernelsSumInTheSameOrderOnEveryGpu) {
  for (const GpuLimits& gpu : {kH100, kA100, kL4Limits, kRtx5090}) {
    for (const TileFormat& format : kFormats) {
      for (const auto [rows, columns] :
           {test::Shape{1536, 2048}, {2048, 768}, {4096, 14336}, {5, 7}}) {
        const TiledMatrix matrix{nullptr, format, rows, columns};
        for (const int tokens : {1, 2, 9, 32}) {
          const auto plan = [&](Routed routed) {
            return PlanExperts(matrix, {routed, tokens, 8, 128, true}, gpu).value();
          };
          EXPECT_EQ(plan(Routed::kSelected).segments, plan(Routed::kGrouped).segments);
          EXPECT_EQ(plan(Routed::kReduced).segments, plan(Routed::kGrouped).segments);
        }
        EXPECT_TRUE(PlanExperts(matrix, {Routed::kGrouped, 8192, 8, 8, false}, gpu).has_value());
      }
    }
  }
}

TEST(GemmPlan, DeterministicSegmentsDependOnlyOnTheMatrix) {
  for (GpuLimits gpu : {kH100, kA100, kL4Limits, kRtx5090}) {
    gpu.deterministic = true;
    for (const TileFormat& format : kFormats) {
      for (const auto [rows, columns] :
           {test::Shape{1536, 2048}, {2048, 768}, {4096, 14336}, {5, 7}}) {
        const TiledMatrix matrix{nullptr, format, rows, columns};
        const int dense = PlanGemm(matrix, 1, gpu).segments;
        const int routed =
            PlanExperts(matrix, {Routed::kSelected, 1, 8, 128, true}, gpu).value().segments;
        for (const int tokens : {2, 9, 32, 33, 129, 8192}) {
          const GemmPlan plan = PlanGemm(matrix, tokens, gpu);
          EXPECT_EQ(plan.segments, dense);
          EXPECT_EQ(std::min(plan.column_warps, plan.splits), 1);
          const ExpertWork work{Routed::kGrouped, tokens, 8, 128, tokens <= 32};
          EXPECT_EQ(PlanExperts(matrix, work, gpu).value().segments, routed);
        }
      }
    }
  }
}

TEST(GemmPlan, DecodeOnAnH100FillsEveryMultiprocessorInOneWave) {
  for (const auto [rows, columns] : test::kLlama8bProjections) {
    for (const int tokens : {1, 8, 32}) {
      const GemmPlan plan = PlanGemm({nullptr, {Rule::kTable, 4, 1}, rows, columns}, tokens, kH100);
      EXPECT_LE(plan.grid, 2 * kH100.sm_count);
      EXPECT_GE(plan.grid, kH100.sm_count) << rows << " x " << columns << ", " << tokens;
      EXPECT_EQ(plan.shared_bytes, kH100.half_shared_bytes());
    }
  }
}

}  // namespace
}  // namespace nibble::cuda
