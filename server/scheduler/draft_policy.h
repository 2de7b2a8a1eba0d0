#pragma once

#include <span>

#include "backend/capacity.h"
#include "server/scheduler/acceptance.h"
#include "server/scheduler/step_costs.h"

namespace nibble {

// Chooses the number of drafts for each step that only decodes: the one with the most expected
// tokens a second. See "Drafts" in docs/scheduling.md. It has no clock, and is told the times.
class DraftPolicy {
 public:
  struct Row {
    int grade = 0;  // Of its request's score, as in Acceptance.
    int room = 0;   // The most drafts that it could take.
  };

  // The capacity must outlive the policy.
  explicit DraftPolicy(const Capacity& capacity) : capacity_(capacity) {}

  // Returns one of Capacity::draft_counts, or 0. Each row is to take as many as it has room for.
  int Choose(std::span<const Row> rows);

  double score_of_new_request() const { return acceptance_.typical_score(); }
  // These take in a row's result, and update its request's score. `grade` is that of its Row.
  void RecordDrafts(int grade, int drafts, int accepted, double& score);
  void RecordGuess(int grade, bool was_right, double& score);
  // `step.drafts` is that of its longest row.
  void RecordStep(DecodeStep step, double seconds);

 private:
  // The share of the time that probes may waste, at first and after many that found nothing.
  static constexpr double kFirstProbeShare = 0.04, kLastProbeShare = 0.004;

  bool ProbeIsDue(double waste);

  const Capacity& capacity_;
  Acceptance acceptance_;
  StepCosts costs_;
  bool drafter_guesses_ = false;
  double probe_share_ = kFirstProbeShare;
  int plain_steps_ = 0;  // Since the last with drafts.
};

}  // namespace nibble
