#pragma once

#include <filesystem>

#include "backend/checkpoint/tower_weights.h"

namespace nibble {
struct ImageOptions;
}

namespace nibble::gguf {

// As Checkpoint::OpenTower, for the GGUF model in `file`.
absl::StatusOr<TowerSource> OpenTower(const std::filesystem::path& file, const ModelSpec& decoder,
                                      const ImageOptions& options);

}  // namespace nibble::gguf
