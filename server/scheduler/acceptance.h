#pragma once

#include <array>

#include "backend/step.h"

namespace nibble {

// Predicts how many of a row's drafts will be accepted.
//
// Each request has a *score*, a moving average of its last few drafts' fates, which falls into one
// of a few *grades*. How much a score says depends on the drafter: copying succeeds in long runs,
// while a model's misses are nearly independent. So the server learns, for each grade, how often
// the draft at each depth was then accepted.
class Acceptance {
 public:
  static constexpr int kGrades = 9;
  using Yields = std::array<double, 1 + kMaxDrafts>;

  static int GradeOf(double score);
  // The score with which a request begins.
  double typical_score() const { return typical_score_; }

  // The mean tokens of a row of this grade, by its number of drafts.
  Yields ExpectedTokens(int grade) const;
  // Takes in the result of a row that had `grade` when it was planned, and updates its `score`.
  void Record(int grade, int drafts, int accepted, double& score);

 private:
  // These count the drafts at one depth that followed only accepted ones. Older ones weigh less.
  struct Tally {
    double tried = 0, accepted = 0;
  };

  std::array<std::array<Tally, kMaxDrafts>, kGrades> tallies_{};
  double typical_score_ = 0;
};

}  // namespace nibble
