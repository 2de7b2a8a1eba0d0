// The fuzz targets without libFuzzer: their seeds, and seeded mutations of those.
// --gtest_random_seed=N gives other mutations.
#include <google/protobuf/stubs/logging.h>
#include <gtest/gtest.h>

#include <random>

#include "tests/fuzz/targets.h"

namespace nibble::fuzz {
namespace {

constexpr int kMutations = 2000;
constexpr const char* kWords[] = {"0",  "-1", "1e99", "0.5", "2147483648", "null", "true",
                                  "[]", "{}", "\"\"", "é",   "\xff",       ","};

std::string Mutated(std::string input, const std::string& other, std::minstd_rand& dice) {
  const size_t at = dice() % input.size();
  switch (dice() % 4) {
    case 0:
      input[at] = static_cast<char>(dice());
      return input;
    case 1:
      return input.erase(at, dice() % 12);
    case 2: {
      const size_t from = dice() % other.size();
      return input.insert(at, other, from, dice() % 40);
    }
    default:  // A number, if one follows.
      const size_t start = std::min(input.find_first_of("0123456789", at), input.size());
      const size_t length = input.find_first_not_of("0123456789.", start) - start;
      return input.replace(start, length, kWords[dice() % std::size(kWords)]);
  }
}

using Fuzz = testing::TestWithParam<const Target*>;

TEST_P(Fuzz, SeedsAreAccepted) {
  for (const std::string& seed : GetParam()->seeds()) EXPECT_TRUE(GetParam()->run(seed)) << seed;
}

TEST_P(Fuzz, MutationsKeepTheProperties) {
  const google::protobuf::LogSilencer silencer;
  const std::vector<std::string> seeds = GetParam()->seeds();
  std::minstd_rand dice(1 + GTEST_FLAG_GET(random_seed));
  int accepted = 0;
  for (int i = 0; i < kMutations; ++i) {
    const std::string& other = seeds[dice() % seeds.size()];
    accepted += GetParam()->run(Mutated(seeds[i % seeds.size()], other, dice));
  }
  EXPECT_GT(accepted, kMutations / 100);
  EXPECT_LT(accepted, kMutations);
}

INSTANTIATE_TEST_SUITE_P(, Fuzz, testing::ValuesIn(kTargets),
                         [](const auto& target) { return target.param->name; });

}  // namespace
}  // namespace nibble::fuzz
