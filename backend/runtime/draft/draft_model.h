// A drafter with weights: its checkpoint, what it will cost, and the way onto a device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "backend/checkpoint/checkpoint.h"
#include "backend/options.h"
#include "backend/runtime/blocks/model.h"
#include "backend/runtime/draft/drafter.h"

namespace nibble {

struct LoadedDrafter {
  std::unique_ptr<Drafter> drafter;
  int64_t weight_bytes = 0;
  std::vector<std::shared_ptr<ExpertBanks>> experts;  // For ChooseExpertKernels.
};

// An opened and validated drafter. Nothing of it is on a device yet.
class DraftModel {
 public:
  // options.draft.source is kMtp or kFolder. With kMtp, NOT_FOUND means that the checkpoint has no
  // MTP layer; with random weights its config decides that. `target_weights` must outlive the
  // result.
  static absl::StatusOr<std::unique_ptr<DraftModel>> Open(const BackendOptions& options,
                                                          const Checkpoint& target_checkpoint,
                                                          const ModelSpec& target,
                                                          const Weights& target_weights,
                                                          bool headers_only);
  ~DraftModel();

  std::string name() const;  // As BackendInfo::drafter.
  const DrafterNeeds& needs() const;
  const ModelSpec& decoder() const;
  int max_drafts() const;  // kMaxDrafts, or less for a drafter of blocks.
  // The layers that have a KV cache of their own. Pass::caches must have them after the target's.
  const std::vector<LayerSpec>& cached_layers() const;
  // Whether its passes begin one position before the step, which sliding windows must still hold.
  bool looks_back() const;

  absl::StatusOr<size_t> WeightBytes(size_t (*bytes_of)(const MatrixShape&)) const;
  size_t WorkspaceBytes(const Limits& limits) const;

  // The drafter shares matrices with `target`, and keeps them alive.
  absl::StatusOr<LoadedDrafter> Load(Device& device, const Model& target, const Limits& limits,
                                     const LayerBuilder& build_layers) const;
  // As Weights::CheckUnchanged.
  absl::Status CheckUnchanged() const;

 private:
  struct Parts;
  explicit DraftModel(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

}  // namespace nibble
