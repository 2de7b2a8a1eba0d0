// The tiny drafters of tests/data/drafters, and a back end in which a test can watch one.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "tests/backend/runtime/models.h"
#include "tests/support/files.h"

namespace nibble::test {

inline constexpr int kTestDrafts = 3;

std::vector<std::string> DrafterNames();

// A drafter and its target. An MTP layer that belongs inside its model is put into a copy of that.
class TestDrafter {
 public:
  // What the reference class made of one position's drafts.
  struct Draft {
    std::vector<float> logits;  // Every kLogitStride-th. Minus infinity rules a token out.
    TokenId token = 0;          // -1 if rounding could change a route or a cluster.
    float margin = 0;
  };
  struct Case {
    std::vector<TokenId> ids;  // The prompt and the target's answer.
    int prompt_length = 0;
    std::vector<std::vector<Draft>> drafts;  // After each token of the answer.
  };
  static constexpr int kLogitStride = 4;

  explicit TestDrafter(const std::string& name);
  BackendOptions Options(const std::string& device) const;

  std::filesystem::path folder;
  TestModel target;
  std::vector<Case> cases;
  int head_rows = 0;

 private:
  TempFolder combined_;
};

// A back end that keeps its drafter's logits and drafts, and then verifies other drafts instead.
class WatchedBackend {
 public:
  // options.device is "cpu", "cuda", or "queued" for a QueuedDevice.
  WatchedBackend(const BackendOptions& options, int head_rows);

  Backend& backend() const { return *backend_; }
  void ReplaceDrafts(int slot, const std::vector<TokenId>& drafts) const;
  // These are of the slot's last step with kTestDrafts drafts. Slot 0 is reserved for padding.
  std::vector<float> Logits(int slot, int draft) const;
  std::vector<TokenId> Drafts(int slot) const;

 private:
  class Watcher;

  std::unique_ptr<Backend> backend_;
  Watcher* watcher_ = nullptr;
};

}  // namespace nibble::test
