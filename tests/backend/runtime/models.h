// The test checkpoints, and their producers' values: see tests/data/models/README.md.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "backend/options.h"
#include "tests/backend/runtime/driver.h"

namespace nibble::test {

// The folders of tests/data/models that have weights, and those in the colon-separated
// NIBBLE_TEST_MODELS. Each holds a checkpoint and its expected.json.
std::vector<std::filesystem::path> ModelFolders();

// How far log-probabilities are from the producer's in fp32.
struct Gap {
  double mean = 0, worst = 0;
};

struct TestModel {
  struct Case {
    std::vector<TokenId> prompt_ids, greedy_ids;
    std::vector<double> prompt_logprobs, greedy_logprobs;
  };

  static TestModel Read(const std::filesystem::path& folder);
  static TestModel Named(const std::string& name);  // In tests/data/models.

  // Limits just big enough for all the cases at once, and no timing, so that loading is quick.
  BackendOptions Options(const std::string& device) const;
  // One for each case.
  std::vector<Sequence> Sequences() const;
  // Over the outputs of Sequences(). A continuation counts only as far as it is the producer's, and
  // in a mixture, one position that a flipped route would explain does not count.
  Gap GapOf(const std::vector<Output>& outputs) const;
  // Expects the producer's continuations, and a gap within the tolerance.
  void ExpectMatches(const std::vector<Output>& outputs) const;

  std::filesystem::path folder;
  std::vector<std::string> formats;
  Gap tolerance;
  bool mixture = false;
  std::vector<Case> cases;
};

// Copies a checkpoint, and applies a JSON merge patch to its config.json.
void CopyWithConfig(const std::filesystem::path& from, const std::filesystem::path& to,
                    const std::string& patch);

}  // namespace nibble::test
