#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

#include "base/status.h"

namespace nibble {

// A whole file, mapped read-only. Moving the object keeps views of it valid.
class MappedFile {
 public:
  static absl::StatusOr<MappedFile> Open(const std::filesystem::path& path);

  std::span<const std::byte> bytes() const { return {data_.get(), data_.get_deleter().size}; }

  // If `range` lies in this file, takes its pages out of the process's resident memory. Reading
  // them again is still allowed.
  void Evict(std::span<const std::byte> range) const;

 private:
  struct Unmap {
    size_t size;
    void operator()(std::byte* data) const;
  };

  MappedFile(std::byte* data, size_t size) : data_(data, Unmap{size}) {}

  std::unique_ptr<std::byte, Unmap> data_;  // Null for an empty file.
};

}  // namespace nibble
