#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "server/hub/resolve.h"
#include "tests/server/hub/mock_hub.h"
#include "tests/support/environment.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace nibble::test {

// An empty cache, and a mock Hub with one commit.
class HubTest : public ::testing::Test {
 protected:
  using Request = MockHub::Request;
  using Reply = MockHub::Reply;
  using Strings = std::vector<std::string>;

  static constexpr char kWeights[] = "model.safetensors";

  HubTest() {
    setenv("no_proxy", "*", 1);
    for (int i = 0; weights_.size() < 100'000; ++i) weights_ += std::to_string(i);
    files_ = {{"config.json", "{}"}, {"tokenizer.json", "tokens"}, {kWeights, weights_}};
    commit_ = hub_.Commit(files_);
    options_.hub = {.cache = cache_.path(),
                    .endpoint = hub_.endpoint(),
                    .metadata_timeout = std::chrono::seconds(120),
                    .download_timeout = std::chrono::seconds(120),
                    .first_retry_wait = {}};
  }

  absl::StatusOr<std::filesystem::path> Resolve(std::string_view model = "owner/model") const {
    return ResolveModel(model, options_);
  }

  void ExpectWholeModel() const {
    ASSERT_OK_AND_ASSIGN(const std::filesystem::path folder, Resolve());
    for (const auto& [name, content] : files_) {
      EXPECT_TRUE(ReadFile(folder / name) == content) << name;
    }
  }

  std::filesystem::path Repository() const { return cache_.path() / "models--owner--model"; }
  std::filesystem::path WeightsBlob() const {
    return Repository() / "blobs" / MockHub::Etag(kWeights, weights_);
  }
  std::filesystem::path Partial() const { return WeightsBlob() += ".nibble-partial"; }

  // The Range of each GET of the weights since the last call.
  Strings TakeWeightRanges() {
    Strings ranges;
    for (const Request& request : hub_.TakeRequests()) {
      if (request.Fetches(kWeights)) ranges.push_back(request.range);
    }
    return ranges;
  }

  const TempFolder cache_;
  MockHub hub_;
  std::string weights_;
  MockHub::Files files_;
  std::string commit_;
  ResolveOptions options_;
};

// The same, for code that takes its settings from the environment.
class HubModel : public HubTest {
 protected:
  void Publish(const std::string& folder, const std::string& revision = "main") {
    files_.clear();
    for (const auto& file : std::filesystem::directory_iterator(DataPath(folder))) {
      files_[file.path().filename()] = ReadFile(file.path());
    }
    hub_.Commit(files_, revision);
  }

  const ScopedVariable variables_[6] = {{"HF_ENDPOINT", hub_.endpoint()},
                                        {"HF_HUB_CACHE", cache_.path()},
                                        {"HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"},
                                        {"HF_HUB_ETAG_TIMEOUT", "120"},
                                        {"HF_HUB_OFFLINE", "0"},
                                        {"TRANSFORMERS_OFFLINE", "0"}};
};

}  // namespace nibble::test
