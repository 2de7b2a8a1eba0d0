#pragma once

#include <filesystem>

namespace nibble::test {

// Returns what OpenCheckpoint takes for a test model: its folder, or a GGUF file there. The result
// is empty if the folder has no weights.
inline std::filesystem::path CheckpointIn(const std::filesystem::path& folder) {
  if (!is_directory(folder)) return {};
  if (exists(folder / "config.json")) return folder;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().extension() == ".gguf") return entry.path();
  }
  return {};
}

}  // namespace nibble::test
