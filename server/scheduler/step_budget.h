#pragma once

#include <algorithm>

#include "backend/backend.h"

namespace nibble {

// Consecutive tokens of a prompt.
struct Chunk {
  int position = 0;
  int tokens = 0;
  int scored_from = 0, scored_to = 0;  // The prompt's positions that are yet to be scored.
  bool of_long_prompt = false;         // Whether the prompt has more tokens than a step.
  int grain = 1;                       // It may be cut only after a multiple of so many tokens.
  int unbroken = 0;                    // Nor may it be cut within so many first tokens.
  bool awaits_image =
      false;  // Whether it ends early, and perhaps at once, for an image to be encoded.

  int least_tokens() const { return std::min(tokens, std::max(grain, unbroken)); }
};

// What a step has left for prompt chunks: in tokens, and in the estimated cost that
// backend/capacity.h defines.
class StepBudget {
 public:
  // A step may cost this many times what its tokens cost without attention and scoring. Steps are
  // therefore full until those two are a third of the work, and take about the same time from there
  // on.
  static constexpr double kCostPerToken = 1.5;
  // A step that is cut short by its cost is cut to whole tiles of the GPU's matrix kernels.
  static constexpr int kTileTokens = 128, kLargeTileTokens = 256;

  // While other requests decode, a long prompt gets at most kPacedOperations of a step, which is
  // about 60 ms on an H100. It always gets the cost of kLeastPacedCost tokens, which keeps a large
  // model's steps efficient.
  static constexpr double kPacedOperations = 32e12, kLeastPacedCost = 512;

  // The capacity must outlive the budget.
  StepBudget(const Capacity& capacity, int decode_rows);
  // The budget of a large step of up to `tokens`. It is never less than a paced step's.
  static StepBudget Large(const Capacity& capacity, int tokens);

  bool spent() const { return tokens_ <= 0 || cost_ <= 0; }
  bool Covers(const Chunk& chunk) const { return chunk.tokens <= tokens_ && Cost(chunk) <= cost_; }
  bool HasTokensToBegin(const Chunk& chunk) const { return chunk.least_tokens() <= tokens_; }
  // Returns as much of the chunk's start as the budget covers, but at least Chunk::least_tokens.
  Chunk Cut(Chunk chunk) const;
  void Spend(const Chunk& chunk);
  bool CoversTower(double cost) const { return cost * long_prompt_weight_ <= cost_; }
  // Spends on as many of the tower's `units` of work as it covers, but on at least one, and returns
  // their number. They are paced as a long prompt is.
  int SpendOnTower(int units, double unit_cost);
  // Returns the half of the budget that other prompts may take, less whatever `cut` needs for its
  // least tokens.
  StepBudget Half(const Chunk& cut) const;

 private:
  int CoveredTokens(Chunk chunk) const;
  int EvenTokens(int rest, int covered) const;
  double Cost(const Chunk& chunk) const;

  const Capacity* capacity_;
  int step_tokens_;  // With those that are spent.
  int tokens_;
  double cost_;
  double long_prompt_weight_ = 1;
  bool large_ = false;
};

}  // namespace nibble
