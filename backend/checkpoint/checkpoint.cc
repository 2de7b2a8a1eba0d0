#include "backend/checkpoint/checkpoint.h"

#include "backend/checkpoint/drafter_weights.h"

namespace nibble {

absl::StatusOr<std::unique_ptr<DrafterWeights>> Checkpoint::OpenDrafterWeights(
    const DrafterSpec& /*drafter*/) const {
  return absl::NotFoundError(absl::StrCat(name(), " holds no drafter"));
}

absl::StatusOr<ModelSpec> LoadModelSpec(const Checkpoint& checkpoint) {
  ASSIGN_OR_RETURN(const JsonNode config, checkpoint.Config());
  return ReadModelSpec(config);
}

}  // namespace nibble
