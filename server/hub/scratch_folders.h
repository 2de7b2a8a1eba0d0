#pragma once

#include <filesystem>
#include <system_error>
#include <utility>
#include <vector>

namespace nibble {

// Removes the folders that it was given when it is destroyed.
class ScratchFolders {
 public:
  ScratchFolders() = default;
  ScratchFolders(const ScratchFolders&) = delete;
  ScratchFolders& operator=(const ScratchFolders&) = delete;
  ~ScratchFolders() {
    std::error_code ignored;
    for (const std::filesystem::path& folder : folders_) remove_all(folder, ignored);
  }

  std::filesystem::path Add(std::filesystem::path folder) {
    return folders_.emplace_back(std::move(folder));
  }

 private:
  std::vector<std::filesystem::path> folders_;
};

}  // namespace nibble
