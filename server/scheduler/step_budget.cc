#include "server/scheduler/step_budget.h"

#include <algorithm>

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
      tokens_(capacity.max_batch_tokens - decode_rows),
      cost_(kCostPerToken * tokens_) {
  if (decode_rows == 0 || capacity.token_operations == 0) return;
  const double paced_cost = std::max(kPacedOperations / capacity.token_operations, kLeastPacedCost);
  long_prompt_weight_ = std::max(1.0, cost_ / paced_cost);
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
  if (const int covered = CoveredTokens(chunk); covered < chunk.tokens) {
    chunk.tokens = std::max(covered - covered % chunk.grain, chunk.least_tokens());
  }
  return chunk;
}

int StepBudget::CoveredTokens(Chunk chunk) const {
  chunk.tokens = std::min(chunk.tokens, tokens_);
  if (Covers(chunk)) return chunk.tokens;

  int covered = 1, too_many = chunk.tokens;
  while (too_many - covered > 1) {
    chunk.tokens = covered + (too_many - covered) / 2;
    (Covers(chunk) ? covered : too_many) = chunk.tokens;
  }
  const int step_tokens = capacity_->max_batch_tokens - tokens_ + covered;
  const int ragged = step_tokens % kTileTokens;
  return ragged < covered ? covered - ragged : covered;
}

void StepBudget::Spend(const Chunk& chunk) {
  tokens_ -= chunk.tokens;
  cost_ -= Cost(chunk);
}

StepBudget StepBudget::Half(const Chunk& cut) const {
  StepBudget half = *this;
  half.tokens_ = std::min(tokens_ / 2, tokens_ - cut.least_tokens());
  half.cost_ /= 2;
  return half;
}

}  // namespace nibble
