// Random routes and banks, and both ways through a bank.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "kernels/reference/experts.h"
#include "kernels/spec/device.h"
#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/random.h"

namespace nibble::test {

enum class Spread {
  kBalanced,
  kHot,
  kRandom,
  kSkewed,  // The last experts take most of the tokens, and the others few or none.
};
inline constexpr Spread kSpreads[] = {Spread::kBalanced, Spread::kHot, Spread::kRandom,
                                      Spread::kSkewed};

std::string Describe(const Routes& routes, Spread spread);
// [tokens][top_k]. Each token's experts are distinct.
std::vector<int32_t> MakeSelected(const Routes& routes, Spread spread, Random& random);

// Poisoned and guarded, and aligned no better than a kernel may assume.
GuardedBytes MakeWorkspace(Device& device, size_t bytes);

// Expert e is stored as experts[e % size], and likewise its `up` matrix, if there are any.
struct BankStorage {
  std::vector<Storage> experts, up;
  bool biased = false;
};

struct BankCall {
  BankProduct params;
  std::vector<Bf16> x;  // A row for each token if the bank is gated, else for each assignment.
  std::vector<int32_t> selected;
  std::vector<float> routing;
  Alignment alignment = Alignment::kWide;
};

struct BankResult {
  std::vector<Bf16> y;  // As the selected kernel lays it out.
  // Of the grouped way through a bank that is not gated: [tokens][top_k][rows].
  std::vector<float> parts;
};

// A random bank on a device, and its weights by the reference. The same arguments give the same
// bank. Past 11 experts and the number of storages the matrices repeat, to keep large banks cheap.
class TestBank {
 public:
  // The columns are rounded up to what every storage can hold.
  TestBank(Device& device, const BankStorage& storage, int experts, int rows, int least_columns);

  const Bank& bank() const { return *bank_; }
  const BankShape& shape() const { return bank_->shape(); }

  // Products come out near 1 in size, where the activations differ the most.
  BankCall MakeCall(int tokens, int top_k, Spread spread);

  // Each runs twice over one workspace, and fails the test unless it gets the same bits.
  BankResult RunSelected(const BankCall& call) const;
  BankResult RunGrouped(const BankCall& call) const;

  // Both ways against the reference, and against each other where they must agree.
  void Check(const BankCall& call) const;
  void Check(int tokens, int top_k, Spread spread, Activation activation = Activation::kSilu);

  // The same for only the first and the last tokens, where the reference would take too long.
  void CheckEnds(int tokens, int top_k, Activation activation = Activation::kSilu);

 private:
  Device& device_;
  Random random_;
  std::string name_;
  std::unique_ptr<Bank> bank_;
  std::deque<reference::Values> matrices_;
  reference::BankWeights weights_;
};

}  // namespace nibble::test
