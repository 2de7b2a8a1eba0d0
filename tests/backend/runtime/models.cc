#include "tests/backend/runtime/models.h"

#include <gtest/gtest.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <numeric>

#include "absl/strings/str_split.h"
#include "backend/checkpoint/checkpoint.h"
#include "backend/runtime/cache/cache_layout.h"
#include "base/check.h"
#include "base/math.h"
#include "tests/support/checkpoints.h"
#include "tests/support/files.h"

namespace nibble::test {
namespace {

// How far one position of a mixture may be off: rounding can change an expert.
constexpr double kFlippedRoute = 2.5;

// Hundreds of loads would bury the results in their log lines.
[[maybe_unused]] const bool kQuiet = (spdlog::set_level(spdlog::level::err), true);

}  // namespace

std::vector<std::filesystem::path> ModelFolders() {
  std::vector<std::filesystem::path> folders;
  for (const auto& entry : std::filesystem::directory_iterator(DataPath("models"))) {
    if (!CheckpointIn(entry.path()).empty()) folders.push_back(entry.path());
  }
  std::sort(folders.begin(), folders.end());
  if (const char* more = std::getenv("NIBBLE_TEST_MODELS")) {
    for (const absl::string_view folder : absl::StrSplit(more, ':', absl::SkipEmpty())) {
      folders.push_back(std::filesystem::weakly_canonical(std::string(folder)));
    }
  }
  return folders;
}

TestModel TestModel::Read(const std::filesystem::path& folder) {
  const auto json = nlohmann::json::parse(ReadFile(folder / "expected.json"));
  const nlohmann::json& bf16_gap = json.at("bf16_gap");
  TestModel model{
      .folder = folder,
      .tolerance = {2 * bf16_gap.at("mean").get<double>(), 4 * bf16_gap.at("worst").get<double>()}};
  model.mixture = json.value("mixture", false);
  json.at("formats").get_to(model.formats);
  for (const nlohmann::json& entry : json.at("cases")) {
    Case& added = model.cases.emplace_back();
    entry.at("prompt_ids").get_to(added.prompt_ids);
    entry.at("greedy_ids").get_to(added.greedy_ids);
    entry.at("prompt_logprobs").get_to(added.prompt_logprobs);
    entry.at("greedy_logprobs").get_to(added.greedy_logprobs);
  }
  return model;
}

TestModel TestModel::Named(const std::string& name) { return Read(DataPath("models") / name); }

BackendOptions TestModel::Options(const std::string& device) const {
  constexpr int kSlots = 16;
  const ModelSpec spec = LoadModelSpec(*OpenCheckpoint(CheckpointIn(folder))).value();
  // With the GPU's pages, which are the longest.
  const Capacity pages = CacheLayout::Of(spec, spec.max_context, 64).ToCapacity({}, false);
  const int most_page_tokens = pages.ResumeTokens();
  int tokens = 0;
  for (const Case& entry : cases) {
    const auto length = static_cast<int>(entry.prompt_ids.size() + entry.greedy_ids.size());
    tokens += RoundUp(length, most_page_tokens);
  }
  const int state_tokens = pages.state_pages * most_page_tokens;
  return {.folder = CheckpointIn(folder),
          .device = device,
          .kv_cache_tokens = std::max(tokens, kSlots * most_page_tokens) + kSlots * state_tokens,
          .max_running = kSlots,
          .max_batch_tokens = std::clamp(tokens, 256, 4096),
          .threads = 1,
          .grouped_from = 4};
}

std::vector<Sequence> TestModel::Sequences() const {
  std::vector<Sequence> sequences;
  for (const Case& entry : cases) {
    sequences.push_back({entry.prompt_ids, static_cast<int>(entry.greedy_ids.size())});
  }
  return sequences;
}

Gap TestModel::GapOf(const std::vector<Output>& outputs) const {
  std::vector<double> distances;
  const auto add = [&](double actual, double expected) {
    distances.push_back(std::isnan(actual) ? INFINITY : std::abs(actual - expected));
  };
  for (size_t i = 0; i < cases.size(); ++i) {
    const Case& expected = cases[i];
    const Output& output = outputs.at(i);
    NIBBLE_CHECK(output.prompt.size() == expected.prompt_logprobs.size());
    for (size_t j = 0; j < output.prompt.size(); ++j) {
      add(output.prompt[j].logprob, expected.prompt_logprobs[j]);
    }
    for (size_t j = 0; j < expected.greedy_ids.size(); ++j) {
      if (output.generated.at(j).token != expected.greedy_ids[j]) break;
      add(output.generated[j].logprob, expected.greedy_logprobs[j]);
    }
  }
  std::ranges::sort(distances);
  if (mixture && distances.back() > tolerance.worst && distances.back() <= kFlippedRoute) {
    distances.pop_back();
  }
  const double sum = std::accumulate(distances.begin(), distances.end(), 0.0);
  return {sum / static_cast<double>(distances.size()), distances.back()};
}

void TestModel::ExpectMatches(const std::vector<Output>& outputs) const {
  for (size_t i = 0; i < cases.size(); ++i) {
    EXPECT_EQ(outputs.at(i).ids(), cases[i].greedy_ids) << "case " << i;
  }
  const Gap gap = GapOf(outputs);
  EXPECT_LE(gap.mean, tolerance.mean);
  EXPECT_LE(gap.worst, tolerance.worst);
  testing::Test::RecordProperty(
      "gap", absl::StrCat("mean ", gap.mean, " of ", tolerance.mean, ", worst ", gap.worst, " of ",
                          tolerance.worst));
}

void CopyWithConfig(const std::filesystem::path& from, const std::filesystem::path& to,
                    const std::string& patch) {
  for (const auto& entry : std::filesystem::directory_iterator(from)) {
    WriteFile(to / entry.path().filename(), ReadFile(entry.path()));
  }
  auto config = nlohmann::json::parse(ReadFile(from / "config.json"));
  config.merge_patch(nlohmann::json::parse(patch));
  WriteFile(to / "config.json", config.dump());
}

}  // namespace nibble::test
