#include "backend/checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <system_error>

namespace nibble {

absl::StatusOr<MappedFile> MappedFile::Open(const std::filesystem::path& path) {
  std::error_code error;
  const auto failure = [&] {
    return Invalid("cannot read ", path.string(), ": ", error.message());
  };
  const size_t size = std::filesystem::file_size(path, error);  // Of regular files only.
  if (error) return failure();
  if (size == 0) return MappedFile(nullptr, 0);

  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  void* data =
      descriptor < 0 ? MAP_FAILED : mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  error.assign(errno, std::generic_category());
  if (descriptor >= 0) close(descriptor);
  if (data == MAP_FAILED) return failure();
  return MappedFile(static_cast<std::byte*>(data), size);
}

void MappedFile::Evict(std::span<const std::byte> range) const {
  // Wraps around to a large number if the range lies before the file.
  const size_t offset =
      reinterpret_cast<uintptr_t>(range.data()) - reinterpret_cast<uintptr_t>(data_.get());
  if (range.empty() || offset >= bytes().size()) return;
  const size_t lead = offset % static_cast<size_t>(sysconf(_SC_PAGESIZE));
  // Only advice: if it fails, the pages stay until the file is unmapped.
  madvise(data_.get() + offset - lead, range.size() + lead, MADV_DONTNEED);
}

void MappedFile::Unmap::operator()(std::byte* data) const { munmap(data, size); }

}  // namespace nibble
