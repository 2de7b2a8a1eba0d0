// A small stand-in for the scheduler, which takes sequences through a back end.
#pragma once

#include <climits>
#include <vector>

#include "backend/backend.h"

namespace nibble::test {

struct Sequence {
  std::vector<TokenId> prompt;
  int generate = 0;
  bool scored = true;  // Both the prompt and what is generated.
  int top_logprobs = 0;
  SlotReset reset;  // The driver chooses the slot.
};

struct Schedule {
  int running = INT_MAX;  // Sequences at a time.
  int chunk = INT_MAX;    // Prompt tokens in a row.
};

struct Output {
  std::vector<ScoredToken> prompt;  // For each token but the first.
  std::vector<ScoredToken> generated;

  std::vector<TokenId> ids() const;  // Of `generated`.
};

// Keeps two steps outstanding, so every generated token is passed on as kLastSampled. Pages come in
// a shuffled order, and so do the rows of a plan. A page that leaves a window is the next to be
// written, by any sequence or group.
absl::StatusOr<std::vector<Output>> Drive(Backend& backend, const std::vector<Sequence>& sequences,
                                          const Schedule& schedule = {});

// One step, waited for. `masks` are those of its masked rows.
absl::StatusOr<StepResult> RunStep(Backend& backend, const StepPlan& plan,
                                   const std::vector<RowMask>& masks = {});

// Expects the same tokens and scores, bit for bit.
void ExpectIdentical(const std::vector<Output>& actual, const std::vector<Output>& expected);

}  // namespace nibble::test
