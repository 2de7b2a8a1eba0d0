// Every test checkpoint on every device, against its producer's log-probabilities.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cctype>
#include <tuple>

#include "backend/checkpoint/checkpoint.h"
#include "backend/model/model_spec.h"
#include "backend/open/load.h"
#include "tests/backend/runtime/models.h"
#include "tests/kernels/support/devices.h"
#include "tests/support/checkpoints.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using DeviceAndFolder = std::tuple<std::string, std::filesystem::path>;

std::string NameOf(const testing::TestParamInfo<DeviceAndFolder>& info) {
  const auto& [device, folder] = info.param;
  const std::filesystem::path last = folder.has_filename() ? folder : folder.parent_path();
  std::string name = device + "_" + last.filename().string();
  std::replace_if(
      name.begin(), name.end(), [](unsigned char c) { return !std::isalnum(c); }, '_');
  return name;
}

class Checkpoint : public testing::TestWithParam<DeviceAndFolder> {
 protected:
  void SetUp() override {
    const auto& [device, folder] = GetParam();
    DeviceOrSkip(device);
    model_ = TestModel::Read(folder);
    options_ = model_.Options(device.substr(0, device.find('_')));
    options_.gpu_limits = CardOf(device);
  }

  // Short prompts that all start in the first step, so that every later step has `count` rows.
  std::vector<Sequence> InStep(int count) const {
    const std::vector<TokenId>& text = model_.cases.back().prompt_ids;
    std::vector<Sequence> sequences;
    for (int i = 0; i < count; ++i) {
      Sequence& sequence = sequences.emplace_back(Sequence{.generate = 4, .top_logprobs = 2});
      for (int j = 0; j <= i % 3; ++j) sequence.prompt.push_back(text[(i + j) % text.size()]);
      sequence.reset.sampling = {.temperature = static_cast<float>(i % 2), .seed = 5};
    }
    return sequences;
  }

  TestModel model_;
  BackendOptions options_;
};

TEST_P(Checkpoint, MatchesItsProducerAlone) {
  ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
  EXPECT_EQ(backend->info().weight_formats, model_.formats);
  ASSERT_OK_AND_ASSIGN(const auto outputs, Drive(*backend, model_.Sequences(), {.running = 1}));
  model_.ExpectMatches(outputs);
}

TEST_P(Checkpoint, MatchesItsProducerBatched) {
  ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
  ASSERT_OK_AND_ASSIGN(const auto outputs, Drive(*backend, model_.Sequences()));
  model_.ExpectMatches(outputs);
}

// The short prompts decode while the long ones are read. Chunks of 13 straddle pages, and the
// prompt of 14 tokens ends with a prefill row of one.
TEST_P(Checkpoint, MatchesItsProducerInChunksAmongDecodeRows) {
  ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
  ASSERT_OK_AND_ASSIGN(const auto outputs, Drive(*backend, model_.Sequences(), {.chunk = 13}));
  model_.ExpectMatches(outputs);
}

TEST_P(Checkpoint, MatchesItsProducerWithoutFusion) {
  options_.fusion = false;
  ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
  for (const Schedule& schedule : {Schedule{.running = 1}, Schedule{.chunk = 50}}) {
    ASSERT_OK_AND_ASSIGN(const auto outputs, Drive(*backend, model_.Sequences(), schedule));
    model_.ExpectMatches(outputs);
  }
}

TEST_P(Checkpoint, ReplayEqualsEagerLaunch) {
  ASSERT_OK_AND_ASSIGN(const auto replaying, LoadBackend(options_));
  options_.graphs = false;
  ASSERT_OK_AND_ASSIGN(const auto eager, LoadBackend(options_));
  for (const int rows : {1, 2, 4, 8, 16}) {
    SCOPED_TRACE(absl::StrCat(rows, " rows"));
    ASSERT_OK_AND_ASSIGN(const auto expected, Drive(*eager, InStep(rows)));
    ASSERT_OK_AND_ASSIGN(const auto actual, Drive(*replaying, InStep(rows)));
    ExpectIdentical(actual, expected);
  }
}

class GpuCheckpoint : public Checkpoint {};

TEST_P(GpuCheckpoint, OverlappingKernelsChangesNoBit) {
  ASSERT_OK_AND_ASSIGN(const auto overlapping, LoadBackend(options_));
  options_.overlap_kernels = false;
  ASSERT_OK_AND_ASSIGN(const auto serial, LoadBackend(options_));
  for (const Schedule& schedule : {Schedule{.running = 1}, Schedule{}, Schedule{.chunk = 50}}) {
    ASSERT_OK_AND_ASSIGN(const auto expected, Drive(*serial, model_.Sequences(), schedule));
    ASSERT_OK_AND_ASSIGN(const auto actual, Drive(*overlapping, model_.Sequences(), schedule));
    ExpectIdentical(actual, expected);
  }
}

class CpuCheckpoint : public Checkpoint {};

TEST_P(CpuCheckpoint, NeitherBatchNorThreadsChangeABit) {
  ASSERT_OK_AND_ASSIGN(const auto one_thread, LoadBackend(options_));
  options_.threads = 3;
  ASSERT_OK_AND_ASSIGN(const auto three_threads, LoadBackend(options_));
  ASSERT_OK_AND_ASSIGN(const auto alone, Drive(*one_thread, model_.Sequences(), {.running = 1}));
  ASSERT_OK_AND_ASSIGN(const auto mixed, Drive(*three_threads, model_.Sequences(), {.chunk = 13}));
  ExpectIdentical(mixed, alone);
}

class Mixture : public Checkpoint {};

// No step of these is too large for the selected kernels.
constexpr Schedule kSmallSteps[] = {{.running = 1, .chunk = kMaxSelectedTokens}, {.chunk = 7}};

TEST_P(Mixture, MatchesItsProducerOnEitherSideOfTheSwitch) {
  for (const int grouped_from : {1, kMaxSelectedTokens + 1}) {
    SCOPED_TRACE(absl::StrCat("grouped from ", grouped_from));
    options_.grouped_from = grouped_from;
    ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
    for (const Schedule& schedule : kSmallSteps) {
      ASSERT_OK_AND_ASSIGN(const auto outputs, Drive(*backend, model_.Sequences(), schedule));
      model_.ExpectMatches(outputs);
    }
  }
}

// Timing may put the switch anywhere between these two.
TEST_P(Mixture, TheSwitchChangesNoBit) {
  options_.grouped_from = 2;
  ASSERT_OK_AND_ASSIGN(const auto early, LoadBackend(options_));
  options_.grouped_from = kMaxSelectedTokens + 1;
  ASSERT_OK_AND_ASSIGN(const auto late, LoadBackend(options_));
  for (const Schedule& schedule : kSmallSteps) {
    ASSERT_OK_AND_ASSIGN(const auto expected, Drive(*late, model_.Sequences(), schedule));
    ASSERT_OK_AND_ASSIGN(const auto actual, Drive(*early, model_.Sequences(), schedule));
    ExpectIdentical(actual, expected);
  }
}

auto On(const std::vector<std::string>& devices,
        const std::vector<std::filesystem::path>& folders = ModelFolders()) {
  return testing::Combine(testing::ValuesIn(devices), testing::ValuesIn(folders));
}

std::vector<std::string> CpuAndCards() {
  std::vector<std::string> devices = CardDeviceNames();
  devices.emplace_back("cpu");
  return devices;
}

std::vector<std::filesystem::path> MixtureFolders() {
  std::vector<std::filesystem::path> folders = ModelFolders();
  std::erase_if(folders, [](const std::filesystem::path& folder) {
    const absl::StatusOr<ModelSpec> spec = LoadModelSpec(*OpenCheckpoint(CheckpointIn(folder)));
    return spec.ok() && spec->Banks().empty();
  });
  return folders;
}

INSTANTIATE_TEST_SUITE_P(, Checkpoint, On(CpuAndCards()), NameOf);
INSTANTIATE_TEST_SUITE_P(, GpuCheckpoint, On({"cuda"}), NameOf);
INSTANTIATE_TEST_SUITE_P(, CpuCheckpoint, On({"cpu"}), NameOf);
INSTANTIATE_TEST_SUITE_P(, Mixture, On(CpuAndCards(), MixtureFolders()), NameOf);

}  // namespace
}  // namespace nibble::test
