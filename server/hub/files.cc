#include "server/hub/files.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

namespace nibble {

namespace fs = std::filesystem;

absl::Status CacheWriteError(const fs::path& path, std::error_code error) {
  const std::string cause = absl::StrCat("cannot write ", path.string(), ": ", error.message());
  if (error.value() == ENOSPC || error.value() == EDQUOT || error.value() == EFBIG) {
    return absl::ResourceExhaustedError(absl::StrCat(
        cause, ". Free some space and start again to resume, or set HF_HOME to a larger disk"));
  }
  return absl::FailedPreconditionError(
      absl::StrCat(cause, ". Set HF_HOME to a folder that this user can write to"));
}

absl::Status CreateParentFolders(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  return error ? CacheWriteError(path.parent_path(), error) : absl::OkStatus();
}

absl::StatusOr<AppendFile> AppendFile::Open(const fs::path& path) {
  RETURN_IF_ERROR(CreateParentFolders(path));
  AppendFile file(path, -1);
  file.descriptor_ = open(path.c_str(), O_RDWR | O_APPEND | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
  if (file.descriptor_ < 0) return file.LastError();
  return file;
}

absl::StatusOr<std::optional<AppendFile>> AppendFile::Lock(const fs::path& path) {
  while (true) {
    ASSIGN_OR_RETURN(AppendFile file, Open(path));
    int result = flock(file.descriptor_, LOCK_EX | LOCK_NB);
    if (result != 0 && errno == EWOULDBLOCK) {
      spdlog::info("Waiting for another process that holds {}", path.string());
      result = flock(file.descriptor_, LOCK_EX);
    }
    if (result != 0 && errno == EINTR) continue;
    // Lustre, NFS without its lock daemon and FUSE mounts each have their own way to say so.
    if (result != 0 &&
        (errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP || errno == EINVAL)) {
      return std::optional<AppendFile>();
    }
    struct stat status {};
    if (result != 0 || fstat(file.descriptor_, &status) != 0) return file.LastError();
    // Some versions of Python's client delete the file as they release it.
    if (status.st_nlink > 0) return std::optional(std::move(file));
  }
}

AppendFile::~AppendFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::StatusOr<size_t> AppendFile::Read(char* buffer, size_t capacity) {
  const ssize_t count = TEMP_FAILURE_RETRY(read(descriptor_, buffer, capacity));
  if (count < 0) return LastError();
  return count;
}

absl::Status AppendFile::Append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(descriptor_, bytes.data(), bytes.size()));
    if (count < 0) return LastError();
    bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::Status AppendFile::Clear() {
  return ftruncate(descriptor_, 0) == 0 ? absl::OkStatus() : LastError();
}

absl::Status AppendFile::Publish(const fs::path& destination) {
  RETURN_IF_ERROR(CreateParentFolders(destination));
  if (fsync(descriptor_) != 0 || rename(path_.c_str(), destination.c_str()) != 0) {
    return LastError();
  }
  return absl::OkStatus();
}

absl::Status AppendFile::LastError() const {
  return CacheWriteError(path_, {errno, std::generic_category()});
}

}  // namespace nibble
