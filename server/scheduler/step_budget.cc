#include "server/scheduler/step_budget.h"

#include <algorithm>

#include "backend/step_sizes.h"
#include "base/math.h"

namespace nibble {
namespace {

// The positions that the first `tokens` tokens of a sequence attend to, in all.
double Attended(double tokens, int window) {
  const double growing = window == 0 ? tokens : std::min<double>(tokens, window);
  return growing * (growing + 1) / 2 + (tokens - growing) * window;
}

}  // namespace

StepBudget::StepBudget(const Capacity& capacity, int decode_rows)
    : capacity_(&capacity),
      step_tokens_(capacity.max_batch_tokens),
      tokens_(capacity.max_batch_tokens - decode_rows),
      cost_(kCostPerToken * tokens_) {
  if (decode_rows == 0 || capacity.token_operations == 0) return;
  const double paced_cost = std::max(kPacedOperations / capacity.token_operations, kLeastPacedCost);
  long_prompt_weight_ = std::max(1.0, cost_ / paced_cost);
}

StepBudget StepBudget::Large(const Capacity& capacity, int tokens) {
  StepBudget budget(capacity, /*decode_rows=*/0);
  budget.large_ = true;
  budget.step_tokens_ = budget.tokens_ = tokens;
  budget.cost_ = capacity.token_operations == 0
                     ? kCostPerToken * tokens
                     : std::max(budget.cost_, kLargeStepOperations / capacity.token_operations);
  return budget;
}

double StepBudget::Cost(const Chunk& chunk) const {
  const double tokens = chunk.tokens;
  double attended = 0;
  for (const CacheGroup& group : capacity_->groups) {
    attended += group.attention_share * (Attended(chunk.position + tokens, group.window) -
                                         Attended(chunk.position, group.window));
  }
  const int scored = std::min(chunk.scored_to, chunk.position + chunk.tokens) -
                     std::max(chunk.scored_from, chunk.position);
  const double cost = tokens + attended * capacity_->attended_position_cost +
                      std::max(scored, 0) * capacity_->scored_position_cost;
  return chunk.of_long_prompt ? cost * long_prompt_weight_ : cost;
}

Chunk StepBudget::Cut(Chunk chunk) const {
  if (int covered = CoveredTokens(chunk); covered < chunk.tokens) {
    covered = EvenTokens(chunk.tokens, covered);
    chunk.tokens = std::max(covered - covered % chunk.grain, chunk.least_tokens());
  }
  return chunk;
}

// A prompt that has large steps to itself spreads its `rest` evenly over them, since a small last
// step would be slow for its size.
int StepBudget::EvenTokens(int rest, int covered) const {
  if (!large_ || tokens_ < step_tokens_) return covered;
  const int even = CeilDiv(rest, CeilDiv(rest, covered));
  return std::min(covered, CeilDiv(even, kLargeTileTokens) * kLargeTileTokens);
}

int StepBudget::CoveredTokens(Chunk chunk) const {
  chunk.tokens = std::min(chunk.tokens, tokens_);
  if (Covers(chunk)) return chunk.tokens;

  int covered = 1, too_many = chunk.tokens;
  while (too_many - covered > 1) {
    chunk.tokens = covered + (too_many - covered) / 2;
    (Covers(chunk) ? covered : too_many) = chunk.tokens;
  }
  const int ragged = (step_tokens_ - tokens_ + covered) % (large_ ? kLargeTileTokens : kTileTokens);
  return ragged < covered ? covered - ragged : covered;
}

void StepBudget::Spend(const Chunk& chunk) {
  tokens_ -= chunk.tokens;
  cost_ -= Cost(chunk);
}

int StepBudget::SpendOnTower(int units, double unit_cost) {
  const double cost = unit_cost * long_prompt_weight_;
  if (units * cost > cost_) units = std::max(static_cast<int>(cost_ / cost), 1);
  cost_ -= units * cost;
  return units;
}

StepBudget StepBudget::Half(const Chunk& cut) const {
  StepBudget half = *this;
  half.tokens_ = std::min(tokens_ / 2, tokens_ - cut.least_tokens());
  half.cost_ /= 2;
  return half;
}

}  // namespace nibble
