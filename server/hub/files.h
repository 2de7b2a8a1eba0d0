// The few file operations that the cache needs, with errors that say what to do.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>
#include <system_error>
#include <utility>

#include "base/status.h"

namespace nibble {

absl::Status CacheWriteError(const std::filesystem::path& path, std::error_code error);
absl::Status CreateParentFolders(const std::filesystem::path& path);

// A file that is open for reading and appending.
class AppendFile {
 public:
  // Creates the file and its folders if need be.
  static absl::StatusOr<AppendFile> Open(const std::filesystem::path& path);
  // Waits for the exclusive lock that Python's client also takes. It lasts until the result is
  // destroyed or the process ends. The result is empty on a file system that has no locks.
  static absl::StatusOr<std::optional<AppendFile>> Lock(const std::filesystem::path& path);

  AppendFile(AppendFile&& other) noexcept
      : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}
  ~AppendFile();

  // Reads on from the last read, and returns how many bytes it got: 0 at the end.
  absl::StatusOr<size_t> Read(char* buffer, size_t capacity);
  absl::Status Append(std::string_view bytes);
  absl::Status Clear();
  // Flushes the file to disk and renames it, so that `destination` is never seen incomplete.
  absl::Status Publish(const std::filesystem::path& destination);

 private:
  AppendFile(std::filesystem::path path, int descriptor)
      : path_(std::move(path)), descriptor_(descriptor) {}

  absl::Status LastError() const;

  std::filesystem::path path_;
  int descriptor_;
};

}  // namespace nibble
