#include "backend/checkpoint/checkpoint.h"

#include <system_error>

#include "backend/checkpoint/drafter_weights.h"
#include "backend/checkpoint/folder_checkpoint.h"
#include "backend/checkpoint/gguf/gguf_checkpoint.h"

namespace nibble {

absl::StatusOr<std::unique_ptr<DrafterWeights>> Checkpoint::OpenDrafterWeights(
    const DrafterSpec& /*drafter*/) const {
  return absl::NotFoundError(absl::StrCat(name(), " holds no drafter"));
}

std::unique_ptr<Checkpoint> OpenCheckpoint(const CheckpointSource& source, bool headers_only) {
  if (std::error_code ignored; std::filesystem::is_regular_file(source.path, ignored)) {
    return std::make_unique<GgufCheckpoint>(source, headers_only);
  }
  return std::make_unique<FolderCheckpoint>(source.path, headers_only, source.config_overrides);
}

absl::StatusOr<ModelSpec> LoadModelSpec(const Checkpoint& checkpoint) {
  ASSIGN_OR_RETURN(const JsonNode config, checkpoint.Config());
  return ReadModelSpec(config);
}

}  // namespace nibble
