#include "server/scheduler/acceptance.h"

#include <algorithm>

namespace nibble {
namespace {

// The share of a score that one draft decides.
constexpr double kScoreRate = 0.3;
// The shares of the tallies and of the typical score that one row decides.
constexpr double kTallyRate = 1.0 / 128, kTypicalRate = 1.0 / 16;
// The scores at which the grades after the first begin. It takes eleven misses in a row to fall
// from the top to the first, so a request that drafts well leaves that grade's tallies alone.
constexpr std::array<double, Acceptance::kGrades - 1> kBounds = {0.02, 0.08, 0.2, 0.35,
                                                                 0.5,  0.65, 0.8, 0.93};
// An assumed rate of acceptance counts as this many drafts.
constexpr double kAssumedDrafts = 3;

}  // namespace

int Acceptance::GradeOf(double score) {
  return static_cast<int>(std::ranges::upper_bound(kBounds, score) - kBounds.begin());
}

// The first draft is assumed to do as the grade's least score says, and each other as the one
// before it. So a depth that has not been tried for long looks worth a try again.
Acceptance::Yields Acceptance::ExpectedTokens(int grade) const {
  Yields yields{1};
  double rate = grade == 0 ? 0 : kBounds[grade - 1], survival = 1;
  for (int depth = 0; depth < kMaxDrafts; ++depth) {
    const Tally& tally = tallies_[grade][depth];
    rate = (tally.accepted + kAssumedDrafts * rate) / (tally.tried + kAssumedDrafts);
    survival *= rate;
    yields[depth + 1] = yields[depth] + survival;
  }
  return yields;
}

void Acceptance::Record(int grade, int drafts, int accepted, double& score) {
  // Without this floor, the values that only decay would end up subnormal, and slow.
  const auto decay = [](double value, double rate) {
    return value < 1e-9 ? 0 : value * (1 - rate);
  };
  for (int depth = 0; depth < kMaxDrafts; ++depth) {
    Tally& tally = tallies_[grade][depth];
    const bool was_tried = depth < drafts && depth <= accepted, was_accepted = depth < accepted;
    tally.tried = decay(tally.tried, kTallyRate) + was_tried;
    tally.accepted = decay(tally.accepted, kTallyRate) + was_accepted;
    if (was_tried) score = decay(score, kScoreRate) + kScoreRate * was_accepted;
  }
  typical_score_ = decay(typical_score_, kTypicalRate) + kTypicalRate * score;
}

}  // namespace nibble
