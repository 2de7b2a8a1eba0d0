// Whether a back end gets the checkpoint's vision tower. A model that serves text must start
// without it, so whatever is wrong with a tower becomes the cause for which images are refused.
#pragma once

#include <functional>
#include <memory>

#include "backend/checkpoint/checkpoint.h"
#include "backend/checkpoint/tower_weights.h"
#include "backend/runtime/startup/sizing.h"

namespace nibble {

struct TowerChoice {
  TowerSource source;
  MemoryPlan plan;  // With the tower.
};

using PlanWithTower = std::function<absl::StatusOr<MemoryPlan>(const TowerSizes&)>;

// NOT_FOUND if the model has no tower. Any other error is the cause for doing without it.
absl::StatusOr<TowerChoice> ChooseTower(const BackendOptions& options, const DeviceProfile& profile,
                                        const Checkpoint& checkpoint, const ModelSpec& spec,
                                        const PlanWithTower& plan_with);

// Callers are told why their images are refused, but not where the server keeps its files. --check
// leaves the folders out too, since for a model on the Hub they are temporary.
absl::Status WithoutFolders(const absl::Status& cause, const BackendOptions& options);

}  // namespace nibble
