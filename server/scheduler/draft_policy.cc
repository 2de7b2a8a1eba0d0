#include "server/scheduler/draft_policy.h"

#include <algorithm>
#include <array>
#include <optional>

namespace nibble {
namespace {

// Drafts must promise this speed-up. A smaller one is within the error of the estimates.
constexpr double kLeastSpeedUp = 1.03;

}  // namespace

int DraftPolicy::Choose(std::span<const Row> rows) {
  const int count = static_cast<int>(rows.size());
  const int most = capacity_.MostDrafts(count);
  if (most == 0 || capacity_.drafts_are_fixed) return most;
  if (costs_.WantsPlainStep(count)) return 0;

  std::array<std::optional<Acceptance::Yields>, Acceptance::kGrades> yields;
  const auto mean_tokens = [&](int drafts) {
    double sum = 0;
    for (const Row& row : rows) {
      if (!yields[row.grade]) yields[row.grade] = acceptance_.ExpectedTokens(row.grade);
      sum += (*yields[row.grade])[std::min(drafts, row.room)];
    }
    return sum / count;
  };

  int best = 0;
  double best_speed_up = kLeastSpeedUp;
  for (const int drafts : capacity_.draft_counts) {
    if (drafts > most) break;
    const double speed_up = mean_tokens(drafts) / costs_.Cost(count, drafts);
    if (speed_up <= best_speed_up) continue;
    best = drafts;
    best_speed_up = speed_up;
  }
  if (best > 0) {
    probe_share_ = kFirstProbeShare;
    plain_steps_ = 0;
    return best;
  }
  if (drafter_guesses_) return 0;
  const int fewest = capacity_.draft_counts.front();
  return ProbeIsDue(costs_.Cost(count, fewest) - mean_tokens(fewest)) ? fewest : 0;
}

// A probe is a step with drafts that are not expected to pay, since nothing else would show that
// they have begun to. `waste` is its expected loss, in plain steps.
bool DraftPolicy::ProbeIsDue(double waste) {
  if (++plain_steps_ * probe_share_ < waste) return false;
  plain_steps_ = 0;
  probe_share_ = std::max(probe_share_ / 3, kLastProbeShare);
  return true;
}

void DraftPolicy::RecordDrafts(int grade, int drafts, int accepted, double& score) {
  acceptance_.Record(grade, drafts, accepted, score);
}

void DraftPolicy::RecordGuess(int grade, bool was_right, double& score) {
  drafter_guesses_ = true;
  acceptance_.Record(grade, /*drafts=*/1, /*accepted=*/was_right, score);
}

void DraftPolicy::RecordStep(DecodeStep step, double seconds) {
  if (capacity_.drafts_are_fixed || capacity_.MostDrafts(step.rows) == 0) return;
  if (step.drafts > 0) step.drafts = *std::ranges::lower_bound(capacity_.draft_counts, step.drafts);
  costs_.Record(step, seconds);
}

}  // namespace nibble
