// From --draft to a drafter, and to what it adds to a model's limits, cache and memory.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/runtime/draft/draft_model.h"
#include "backend/runtime/step/speculator.h"

namespace nibble {

// A drafter that is chosen, but not loaded. By default it is none.
class DraftChoice {
 public:
  // The checkpoint, opened.
  struct Target {
    const Checkpoint& checkpoint;
    const ModelSpec& spec;
    const Weights& weights;  // It must outlive the choice.
    bool headers_only = false;
  };

  // Returns the context that a drafter would leave room for, or why it does not fit.
  using ContextWith = std::function<absl::StatusOr<int>(const DraftChoice&)>;

  // Opens the drafter that the options name, if it fits. With --draft auto, a model that could
  // start without a drafter must still start. So an MTP layer that cannot be read, does not fit, or
  // takes much of the context gives way to lookup, and that to none.
  static absl::StatusOr<DraftChoice> Make(const BackendOptions& options, const Target& target,
                                          const ContextWith& context_with);
  // Whether the options leave it to the server to have no drafter.
  static bool IsOptional(const DraftOptions& draft);

  std::string name() const;  // As BackendInfo::drafter.
  DrafterNeeds needs() const;
  const DraftModel* model() const { return model_.get(); }  // Null if it has no weights.

  // The target's layers and the drafter's, with the windows that their cache must keep.
  ModelSpec CachedLayers(const ModelSpec& target) const;
  // Sets the limits on drafts, from the others.
  void Limit(Limits& limits) const;
  // Adds the drafter's weights and experts to the model's account of them.
  absl::StatusOr<Speculation> Load(Device& device, Model& target, const Weights& target_weights,
                                   const Limits& limits, const LayerBuilder& build_layers) const;

 private:
  static absl::StatusOr<DraftChoice> Open(const BackendOptions& options, const Target& target);

  std::unique_ptr<DraftModel> model_;
  std::vector<int> counts_;  // As Capacity::draft_counts.
  bool is_fixed_ = false;
};

}  // namespace nibble
