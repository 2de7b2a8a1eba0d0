// LoadBackend's options and errors.
#include "backend/open/load.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include "backend/open/estimate.h"
#include "tests/backend/runtime/device_fixture.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using Quantize = MatrixSource::Quantize;
using testing::AllOf;
using testing::StartsWith;

class Load : public OnEachDevice {
 protected:
  void ExpectCaught(const TestModel& model, const std::string& wrong_config) {
    const TempFolder folder;
    CopyWithConfig(model.folder, folder.path(), wrong_config);
    options_.folder = folder.path();
    ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
    ASSERT_OK_AND_ASSIGN(const auto outputs, Drive(*backend, model.Sequences()));
    EXPECT_GT(model.GapOf(outputs).mean, model.tolerance.mean);
  }
};
NIBBLE_ON_EACH_DEVICE(Load);

TEST_P(Load, TheToleranceCatchesAWrongTheta) {
  ExpectCaught(model_, R"({"rope_parameters": {"rope_theta": 10000}})");
}

TEST_P(Load, TheToleranceCatchesAWrongEps) {
  ExpectCaught(TestModel::Named("llama-f32-eps"), R"({"rms_norm_eps": 1e-4})");
}

// The start adds the vectors to the weights, and on a GPU measures its workspaces.
TEST_P(Load, TheEstimateIsWhatTheStartTakes) {
  options_.max_context = 512;
  options_.kv_cache_tokens = 512;
  ASSERT_OK_AND_ASSIGN(const ModelEstimate estimate,
                       EstimateModel(options_, /*headers_only=*/false));
  ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
  constexpr size_t kVectorBytes = 5 * 64 * sizeof(float);
  EXPECT_EQ(estimate.weight_bytes + kVectorBytes, backend->info().weight_bytes);
  EXPECT_EQ(estimate.cache_bytes, backend->info().cache_bytes);
  if (estimate.on_gpu) return;
  EXPECT_EQ(estimate.workspace_bytes, backend->info().workspace_bytes);
}

TEST(Estimate, CountsTheGpusBufferForActivationOrder) {
  const auto workspace_bytes = [](const char* name) {
    return EstimateModel(TestModel::Named(name).Options("cuda"), false).value().workspace_bytes;
  };
  EXPECT_NEAR(workspace_bytes("llama-gptq") - workspace_bytes("llama-awq"), 128 << 20, 4 << 20);
}

TEST_P(Load, ReportsTheModelAndTheLimits) {
  options_.max_context = 500;
  ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
  const BackendInfo& info = backend->info();
  EXPECT_EQ(info.architecture, "llama");
  EXPECT_THAT(info.device, StartsWith(GetParam()));
  EXPECT_EQ(info.vocabulary_size, 384);
  // The tied head counts once.
  constexpr int kHeadBytes = 2 * 64 * 384, kMatrixBytes = kHeadBytes + 2 * 64 * 2 * 768;
  EXPECT_GE(info.weight_bytes, kMatrixBytes);
  EXPECT_LT(info.weight_bytes, kMatrixBytes + kHeadBytes);

  const Capacity& capacity = backend->capacity();
  EXPECT_EQ(capacity.pages * capacity.page_tokens, options_.kv_cache_tokens);
  EXPECT_EQ(capacity.slots, options_.max_running);
  EXPECT_EQ(capacity.max_batch_tokens, options_.max_batch_tokens);
  EXPECT_EQ(capacity.max_context, 500);
}

TEST_P(Load, TheDefaultsServe) {
  ASSERT_OK_AND_ASSIGN(const auto backend,
                       LoadBackend({.folder = model_.folder, .device = GetParam()}));
  EXPECT_EQ(backend->capacity().max_context, 2048);
  ASSERT_OK_AND_ASSIGN(const auto outputs, Drive(*backend, model_.Sequences()));
  model_.ExpectMatches(outputs);
}

TEST_P(Load, QuantizingShrinksTheWeightsAndKeepsTheModel) {
  ASSERT_OK_AND_ASSIGN(const auto dense, LoadBackend(options_));
  for (const auto& [quantize, formats] :
       {std::pair(Quantize::kNf4, std::vector<std::string>{"bf16", "nf4"}),
        std::pair(Quantize::kAffine4, std::vector<std::string>{"affine4-g64"})}) {
    options_.quantize = quantize;
    ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
    EXPECT_EQ(backend->info().weight_formats, formats);
    EXPECT_LT(backend->info().weight_bytes, dense->info().weight_bytes / 2);
    // Four bits cost far more than rounding does. Unrelated scores would be about 2 apart.
    ASSERT_OK_AND_ASSIGN(const auto outputs, Drive(*backend, model_.Sequences()));
    EXPECT_GT(model_.GapOf(outputs).mean, model_.tolerance.mean);
    EXPECT_LT(model_.GapOf(outputs).mean, 1);
  }
}

TEST_P(Load, RandomWeightsNeedOnlyAConfigAndRepeat) {
  const TempFolder folder;
  WriteFile(folder.path() / "config.json", ReadFile(model_.folder / "config.json"));
  options_.folder = folder.path();
  EXPECT_THAT(LoadBackend(options_), FailsWith("safetensors"));

  options_.random_weights = true;
  for (const auto& [quantize, format] :
       {std::pair(Quantize::kNo, "bf16"), std::pair(Quantize::kNf4, "nf4"),
        std::pair(Quantize::kAffine4, "affine4-g64")}) {
    options_.quantize = quantize;
    ASSERT_OK_AND_ASSIGN(const auto first, LoadBackend(options_));
    ASSERT_OK_AND_ASSIGN(const auto second, LoadBackend(options_));
    EXPECT_THAT(first->info().weight_formats, testing::Contains(format));
    ASSERT_OK_AND_ASSIGN(const auto outputs, Drive(*first, model_.Sequences()));
    ASSERT_OK_AND_ASSIGN(const auto again, Drive(*second, model_.Sequences()));
    ExpectIdentical(again, outputs);
    for (const ScoredToken& token : outputs.back().prompt) {
      ASSERT_TRUE(std::isfinite(token.logprob));
    }
  }
}

TEST_P(Load, RefusesAModelTooBigForTheDevice) {
  const TempFolder folder;
  CopyWithConfig(
      model_.folder, folder.path(),
      R"({"hidden_size": 32768, "intermediate_size": 262144, "num_hidden_layers": 512})");
  options_.folder = folder.path();
  options_.random_weights = true;
  EXPECT_THAT(LoadBackend(options_),
              AllOf(FailsWith("its weights need 24588.02 GiB"), FailsWith(GetParam())));
}

TEST_P(Load, RefusesACacheTooBigForTheDevice) {
  const TempFolder folder;
  CopyWithConfig(model_.folder, folder.path(), R"({"num_hidden_layers": 64})");
  options_.folder = folder.path();
  options_.random_weights = true;
  options_.kv_cache_tokens = 1'000'000'000;
  EXPECT_THAT(LoadBackend(options_), FailsWith("--kv-cache-tokens 1000000000 needs"));
}

TEST_P(Load, NamesABadFlag) {
  const auto with = [&](const std::function<void(BackendOptions&)>& edit) {
    BackendOptions options = options_;
    edit(options);
    return LoadBackend(options).status();
  };
  EXPECT_THAT(with([](auto& o) { o.max_context = 2049; }),
              FailsWith("--max-context is 2049, but the model's limit is 2048"));
  EXPECT_THAT(with([](auto& o) { o.max_context = 2048; }),
              FailsWith("--max-context is 2048, but --kv-cache-tokens"));
  EXPECT_THAT(with([](auto& o) { o.max_context = 1; }), FailsWith("--max-context"));
  EXPECT_THAT(with([](auto& o) { o.kv_cache_tokens = -1; }), FailsWith("--kv-cache-tokens"));
  EXPECT_THAT(with([](auto& o) { o.kv_cache_tokens = INT64_MAX; }), FailsWith("--kv-cache-tokens"));
  EXPECT_THAT(with([](auto& o) { o.max_running = INT_MAX; }), FailsWith("--max-running"));
  EXPECT_THAT(with([](auto& o) { o.max_batch_tokens = INT_MAX; }), FailsWith("--max-batch-tokens"));
  EXPECT_THAT(with([](auto& o) { o.max_batch_tokens = o.max_running - 1; }),
              AllOf(FailsWith("--max-batch-tokens"), FailsWith("--max-running")));
  for (const double fraction : {0.0, 1.5, std::nan("")}) {
    EXPECT_THAT(with([&](auto& o) { o.gpu_memory_fraction = fraction; }),
                FailsWith("--gpu-memory-fraction"));
  }
}

TEST(ChooseDevice, RefusesAnUnknownOrAbsentOne) {
  const TestModel model = TestModel::Named("llama-bf16");
  for (const char* device : {"", "gpu", "cuda:", "cuda:-1", "cuda:x", "cpu:0"}) {
    EXPECT_THAT(LoadBackend(model.Options(device)), FailsWith("--device must be")) << device;
  }
  EXPECT_THAT(LoadBackend(model.Options("cuda:4000")), FailsWith("--device cuda:4000"));
}

TEST(ChooseDevice, AutoTakesTheGpuIfThereIsOne) {
  const TestModel model = TestModel::Named("llama-bf16");
  const bool has_gpu = LoadBackend(model.Options("cuda")).ok();
  ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(model.Options("auto")));
  EXPECT_THAT(backend->info().device, StartsWith(has_gpu ? "cuda:0" : "cpu"));
}

}  // namespace
}  // namespace nibble::test
