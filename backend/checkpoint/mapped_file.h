#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

#include "base/status.h"

namespace nibble {

// A whole file, mapped read-only. Moving the object keeps views of it valid.
//
// Reading a page that has been truncated away, or that the disk cannot deliver, would kill the
// process with SIGBUS. Here the whole mapping turns to zeros instead, and CheckUnchanged fails.
class MappedFile {
 public:
  static absl::StatusOr<MappedFile> Open(const std::filesystem::path& path);

  MappedFile(MappedFile&& other) noexcept;
  MappedFile& operator=(MappedFile&& other) noexcept;
  ~MappedFile();

  std::span<const std::byte> bytes() const;

  // If `range` lies in this file, takes its pages out of the process's resident memory. Reading
  // them again is still allowed.
  void Evict(std::span<const std::byte> range) const;

  // Fails if what has been read so far may differ from what the file held when it was opened.
  // Deleting the file, or renaming another over it, is no change: the mapping keeps the old one.
  absl::Status CheckUnchanged() const;

 private:
  struct Mapping;

  explicit MappedFile(std::unique_ptr<Mapping> mapping);

  std::unique_ptr<Mapping> mapping_;
};

inline std::string_view AsText(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace nibble
