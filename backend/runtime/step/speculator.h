#pragma once

#include <memory>
#include <vector>

#include "backend/runtime/draft/drafter.h"
#include "backend/runtime/draft/state_commit.h"
#include "backend/runtime/step/forward_pass.h"

namespace nibble {

// What a back end needs in order to draft.
struct Speculation {
  std::unique_ptr<Drafter> drafter;  // Null for none.
  StateCommit commit;
  std::vector<int> draft_counts;  // As Capacity has them.
};

// The launches that speculative decoding adds on either side of a step:
//
//   Begin: place the rows, draft | forward pass | sample, accept | End: commit states, absorb
//
// Without a drafter there are none. It refers to the arguments of its constructor.
class Speculator {
 public:
  Speculator(Device& device, const Speculation& speculation, const Workspace& workspace,
             const KvCache& cache, ForwardPass& forward, int sampleable)
      : device_(device),
        speculation_(speculation),
        workspace_(workspace),
        cache_(cache),
        forward_(forward),
        sampleable_(sampleable) {}

  absl::Status Begin(const StepShape& shape);
  // The first half of Begin, for a step whose sampling rows were uploaded again.
  absl::Status PlaceRows(const StepShape& shape) const;
  absl::Status End(const StepShape& shape);

  // Whether Begin writes StepInputs::guesses in a step without drafts.
  bool Guesses(const StepShape& shape) const;

 private:
  absl::Status Draft(const StepShape& shape);

  Device& device_;
  const Speculation& speculation_;
  const Workspace& workspace_;
  const KvCache& cache_;
  ForwardPass& forward_;
  const int sampleable_;
};

}  // namespace nibble
