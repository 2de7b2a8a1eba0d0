// Chooses a checkpoint's container. Only this file knows them all.
#include <system_error>

#include "backend/checkpoint/checkpoint.h"
#include "backend/checkpoint/folder_checkpoint.h"
#include "backend/checkpoint/gguf/gguf_checkpoint.h"

namespace nibble {

std::unique_ptr<Checkpoint> OpenCheckpoint(const CheckpointSource& source, bool headers_only) {
  if (std::error_code ignored; std::filesystem::is_regular_file(source.path, ignored)) {
    return std::make_unique<GgufCheckpoint>(source, headers_only);
  }
  return std::make_unique<FolderCheckpoint>(source.path, headers_only, source.config_overrides);
}

}  // namespace nibble
