#include "backend/checkpoint/checkpoint.h"

#include "backend/checkpoint/folder_checkpoint.h"

namespace nibble {

std::unique_ptr<Checkpoint> OpenCheckpoint(const std::filesystem::path& path, bool headers_only) {
  return std::make_unique<FolderCheckpoint>(path, headers_only);
}

absl::StatusOr<ModelSpec> LoadModelSpec(const Checkpoint& checkpoint) {
  ASSIGN_OR_RETURN(const JsonNode config, checkpoint.Config());
  return ReadModelSpec(config);
}

}  // namespace nibble
