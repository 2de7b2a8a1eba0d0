#include "backend/checkpoint/checkpoint.h"

#include "backend/checkpoint/folder_checkpoint.h"

namespace nibble {

std::unique_ptr<Checkpoint> OpenCheckpoint(const CheckpointSource& source, bool headers_only) {
  return std::make_unique<FolderCheckpoint>(source.path, headers_only, source.config_overrides);
}

absl::StatusOr<ModelSpec> LoadModelSpec(const Checkpoint& checkpoint) {
  ASSIGN_OR_RETURN(const JsonNode config, checkpoint.Config());
  return ReadModelSpec(config);
}

}  // namespace nibble
