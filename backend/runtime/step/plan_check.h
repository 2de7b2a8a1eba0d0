#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/step.h"

namespace nibble {

// How far a slot has come since the back end started.
enum class SlotStage { kUnused, kReset, kSampled };

// Refuses every plan that would make a kernel read or write out of range. This is the last chance,
// because a CUDA graph checks no buffer, and no kernel checks the indices that it is given.
class PlanChecker {
 public:
  PlanChecker() = default;
  PlanChecker(const Capacity& capacity, int vocabulary);

  // An INVALID_ARGUMENT names the field. The checker assumes that a plan which passes is then run.
  absl::Status Admit(const StepPlan& plan);

 private:
  absl::Status CheckReset(const SlotReset& reset) const;
  absl::Status CheckRow(const StepRow& row) const;
  // For a row that has slack, or is in a step that `verifies`.
  absl::Status CheckSpeculative(const StepRow& row, bool verifies) const;
  absl::Status CheckTable(const StepRow& row, size_t group) const;
  absl::Status CheckState(const StepRow& row) const;
  absl::Status CheckGrid(ImageGrid grid) const;
  absl::Status CheckImagePages(const std::vector<int32_t>& pages, int count) const;
  absl::Status CheckImages(const StepRow& row) const;
  absl::Status CheckPiece(const TowerPiece& piece) const;

  Capacity capacity_;
  int vocabulary_ = 0;
  std::vector<SlotStage> stages_;
  TowerPiece last_piece_;
  // Scratch, by slot: the stages as the plan under review leaves them, and its rows' slots.
  std::vector<SlotStage> next_stages_;
  std::vector<bool> in_plan_;
};

// Checks the argument of Backend::Sample in the same way, given each masked row's drafts.
absl::Status CheckMasks(std::span<const RowMask> masks, std::span<const int> draft_counts,
                        int vocabulary, int sampleable);

}  // namespace nibble
