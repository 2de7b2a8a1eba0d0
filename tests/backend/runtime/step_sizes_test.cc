// How many tokens a GPU's step gets by default, for the benchmarks' shapes in affine4.
#include <gtest/gtest.h>

#include <string>

#include "backend/checkpoint/checkpoint.h"
#include "backend/cuda/profile.h"
#include "backend/runtime/startup/sizing.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

absl::StatusOr<int> StepTokens(const std::string& shape, size_t gibibytes,
                               BackendOptions options = {}) {
  options.folder = {DataPath("../../bench/shapes/" + shape)};
  ASSIGN_OR_RETURN(const ModelSpec spec, LoadModelSpec(*OpenCheckpoint(options.folder)));
  const DeviceProfile gpu = GpuProfile(options);
  const absl::StatusOr<std::unique_ptr<Weights>> weights =
      RandomWeights(spec, MatrixSource::Quantize::kAffine4);
  RETURN_IF_ERROR(weights.status());
  ASSIGN_OR_RETURN(const WeightSizes sizes, MeasureWeights(spec, **weights, {}, gpu.matrix_bytes));
  const DraftChoice no_drafter;
  const size_t memory = gibibytes << 30;
  const Sizing sizing(options, gpu, spec, no_drafter, "the device", 64, {memory, memory});
  ASSIGN_OR_RETURN(const MemoryPlan plan, sizing.PlanMemory(sizes, {}));
  return plan.limits.max_batch_tokens;
}

TEST(StepSizes, AreLargeOnALargeCardAlone) {
  for (const auto& [shape, tokens] : {std::pair{"llama-3.1-8b", 8192},
                                      {"qwen3.5-27b", 8192},
                                      {"gemma-4-31b", 8192},
                                      {"qwen3-30b-a3b", 16384},
                                      {"qwen3.5-35b-a3b", 16384},
                                      {"gemma-4-26b-a4b", 16384}}) {
    EXPECT_EQ(StepTokens(shape, 79).value(), tokens) << shape;
    EXPECT_EQ(StepTokens(shape, 24).value(), 4096) << shape;
  }
}

TEST(StepSizes, AreHalvedUntilTheyTakeLittleOfTheCache) {
  EXPECT_EQ(StepTokens("gemma-4-26b-a4b", 48).value(), 8192);
}

TEST(StepSizes, CostNoContextAndBreakNoFlag) {
  // The windows of a large step would not leave room for the model's whole context.
  EXPECT_EQ(StepTokens("gemma-4-31b", 56).value(), 4096);
  EXPECT_EQ(StepTokens("gemma-4-31b", 56, {.max_context = 262144}).value(), 4096);
  EXPECT_EQ(StepTokens("gemma-4-31b", 56, {.max_context = 32768}).value(), 8192);
  EXPECT_EQ(StepTokens("gemma-4-31b", 79, {.kv_cache_tokens = 16384}).value(), 4096);
}

TEST(StepSizes, FollowTheFlag) {
  EXPECT_EQ(StepTokens("qwen3-30b-a3b", 79, {.max_batch_tokens = 4096}).value(), 4096);
}

}  // namespace
}  // namespace nibble::test
