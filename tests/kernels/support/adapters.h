// Random adapters of one matrix, and tokens that mix them.
#pragma once

#include <cmath>
#include <map>
#include <vector>

#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/random.h"

namespace nibble::test {

class RandomLowRank {
 public:
  // Its terms are about as large as its input.
  RandomLowRank(Device& device, int rank, int rows, int columns, Random& random)
      : rank_(rank),
        scale_(random.Uniform(0.5f, 1)),
        a_(random.Bf16s(rank * columns, 1 / std::sqrt(columns))),
        b_(random.Bf16s(rows * rank, 1 / std::sqrt(rank + 1))),
        device_a_(device, a_),
        device_b_(device, b_) {}

  LowRank OnHost() const { return {a_.data(), b_.data(), rank_, scale_}; }
  LowRank OnDevice() const {
    return {device_a_.span().data(), device_b_.span().data(), rank_, scale_};
  }

 private:
  int rank_;
  float scale_;
  std::vector<Bf16> a_, b_;
  Buffer<Bf16> device_a_, device_b_;
};

// From each token's adapter. The last group is empty.
inline std::vector<AdapterGroup> GroupsOf(const std::vector<int32_t>& adapters,
                                          int most = AdapterGroup::kMaxTokens) {
  std::vector<AdapterGroup> groups;
  std::map<int, size_t> open;
  for (int token = 0; token < std::ssize(adapters); ++token) {
    const int adapter = adapters[token];
    if (!open.contains(adapter) || groups[open[adapter]].count == most) {
      open[adapter] = groups.size();
      groups.push_back({adapter});
    }
    AdapterGroup& group = groups[open[adapter]];
    group.tokens[group.count++] = token;
  }
  groups.push_back({kNoAdapter});
  return groups;
}

// The first token has adapter 0, and some have none.
inline std::vector<int32_t> RandomAdapters(int tokens, int count, Random& random) {
  std::vector<int32_t> adapters(tokens);
  for (int token = 1; token < tokens; ++token) adapters[token] = random.Below(count + 1) - 1;
  return adapters;
}

}  // namespace nibble::test
