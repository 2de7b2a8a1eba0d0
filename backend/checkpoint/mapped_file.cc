#include "backend/checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <optional>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "backend/checkpoint/sigbus_guard.h"

namespace nibble {

struct MappedFile::Mapping {
  ~Mapping() {
    guard.reset();
    if (!bytes.empty()) munmap(bytes.data(), bytes.size());
  }

  std::filesystem::path path;
  struct stat opened {};  // The file's status when it was mapped.
  std::span<std::byte> bytes;
  std::optional<SigbusGuard> guard;  // An empty file has none.
};

absl::StatusOr<MappedFile> MappedFile::Open(const std::filesystem::path& path) {
  const auto failure = [&] {
    return Invalid("cannot read ", path.string(), ": ", std::generic_category().message(errno));
  };
  auto mapping = std::make_unique<Mapping>();
  mapping->path = path;
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return failure();
  const absl::Cleanup close_file = [descriptor] { close(descriptor); };
  if (fstat(descriptor, &mapping->opened) != 0) return failure();
  if (!S_ISREG(mapping->opened.st_mode)) {
    return Invalid("cannot read ", path.string(), ": it is not a regular file");
  }
  if (const size_t size = mapping->opened.st_size; size > 0) {
    void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED) return failure();
    mapping->bytes = {static_cast<std::byte*>(data), size};
    mapping->guard.emplace(mapping->bytes);
  }
  return MappedFile(std::move(mapping));
}

MappedFile::MappedFile(std::unique_ptr<Mapping> mapping) : mapping_(std::move(mapping)) {}
MappedFile::MappedFile(MappedFile&& other) noexcept = default;
MappedFile& MappedFile::operator=(MappedFile&& other) noexcept = default;
MappedFile::~MappedFile() = default;

std::span<const std::byte> MappedFile::bytes() const { return mapping_->bytes; }

void MappedFile::Evict(std::span<const std::byte> range) const {
  std::byte* const data = mapping_->bytes.data();
  // The offset wraps around to a large number if the range lies before the file.
  const size_t offset =
      reinterpret_cast<uintptr_t>(range.data()) - reinterpret_cast<uintptr_t>(data);
  if (range.empty() || offset >= bytes().size()) return;
  const size_t lead = offset % static_cast<size_t>(sysconf(_SC_PAGESIZE));
  // If this fails, the pages only stay resident until the file is unmapped.
  madvise(data + offset - lead, range.size() + lead, MADV_DONTNEED);
}

absl::Status MappedFile::CheckUnchanged() const {
  const struct stat& opened = mapping_->opened;
  struct stat now {};
  const bool same_file = stat(mapping_->path.c_str(), &now) == 0 && now.st_dev == opened.st_dev &&
                         now.st_ino == opened.st_ino;
  const char* cause = nullptr;
  if (same_file && now.st_size < opened.st_size) {
    cause = "was truncated";
  } else if (same_file &&
             (now.st_size != opened.st_size || now.st_mtim.tv_sec != opened.st_mtim.tv_sec ||
              now.st_mtim.tv_nsec != opened.st_mtim.tv_nsec)) {
    cause = "was written to";
  } else if (mapping_->guard && mapping_->guard->faulted()) {
    cause = "was truncated, or its disk failed,";
  } else {
    return absl::OkStatus();
  }
  return absl::DataLossError(absl::StrCat(mapping_->path.string(), " ", cause,
                                          " during the load; start again once the file is whole"));
}

}  // namespace nibble
