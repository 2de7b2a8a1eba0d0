#pragma once

#include <array>
#include <cstdint>
#include <map>

#include "backend/step.h"

namespace nibble {

// A step that only decodes.
struct DecodeStep {
  int rows = 0;
  int drafts = 0;       // One of Capacity::draft_counts, or 0 for a *plain* step.
  int64_t context = 0;  // The positions before its rows, in all.
};

// Learns how much longer drafts make a step.
//
// All steps slow down as contexts grow or the machine gets busy, so times taken far apart cannot be
// compared. This class therefore keeps only ratios between steps that ran close together. One
// number of drafts, the *anchor*, follows the drift, and the others are measured against it.
class StepCosts {
 public:
  void Record(const DecodeStep& step, double seconds);

  // The time of a step with these drafts, as a multiple of a plain step's. An estimate that has no
  // measurements errs on the low side, so that a promising step gets tried.
  double Cost(int rows, int drafts) const;
  // Whether the costs for that many rows need a measurement of a plain step.
  bool WantsPlainStep(int rows) const;

 private:
  // The last few measurements of one quantity.
  class Samples {
   public:
    static constexpr int kKept = 5;

    void Add(double value) { values_[count_++ % kKept] = value; }
    int64_t count() const { return count_; }
    // Of two middle values this takes the lower, since most outliers are delays.
    double Median() const;

   private:
    std::array<double, kKept> values_{};
    int64_t count_ = 0;
  };

  struct Cell {
    bool measured() const { return units.count() >= 2; }

    Samples units;        // Step times, as multiples of Load::unit.
    int64_t used_at = 0;  // In Load::steps.
  };

  // What is known of steps with about the same number of rows.
  struct Load {
    Load();
    double Units(int rows, int drafts) const;
    double GuessUnits(int rows, int drafts) const;
    void ForgetUnusedCells();

    std::array<Cell, 1 + kMaxDrafts> cells;  // By drafts.
    Samples unit;                            // In seconds.
    int anchor = 0;
    int steps_off_anchor = 0;
    int plain_steps_due;
    int64_t steps = 0;
    DecodeStep last;
    int64_t last_at = 0;  // In StepCosts::steps_.
  };

  const Load& LoadOf(int rows) const;

  std::map<int, Load> loads_;
  const Load unseen_;
  int64_t steps_ = 0;
};

}  // namespace nibble
