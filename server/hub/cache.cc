#include "server/hub/cache.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "base/format_bytes.h"
#include "base/json_file.h"

namespace nibble {
namespace {

namespace fs = std::filesystem;

// Python's client deletes its own unfinished files, which end in .incomplete.
constexpr char kPartialSuffix[] = ".nibble-partial";

// -1 if there is no such file. Follows links.
int64_t FileBytes(const fs::path& path) {
  std::error_code error;
  const uintmax_t bytes = fs::file_size(path, error);
  return error ? -1 : static_cast<int64_t>(bytes);
}

}  // namespace

RepositoryCache::RepositoryCache(const fs::path& cache, const std::string& repository)
    : folder_(cache / ("models--" + absl::StrReplaceAll(repository, {{"/", "--"}}))),
      locks_(cache / ".locks" / folder_.filename()) {}

fs::path RepositoryCache::Snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

fs::path RepositoryCache::Blob(const RemoteFile& file) const {
  return folder_ / "blobs" / file.hash;
}

fs::path RepositoryCache::Partial(const RemoteFile& file) const {
  return Blob(file) += kPartialSuffix;
}

std::vector<std::string> RepositoryCache::Files(const std::string& commit) const {
  const fs::path snapshot = Snapshot(commit);
  std::vector<std::string> names;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(snapshot, error), end; !error && entry != end;
       entry.increment(error)) {
    if (FileBytes(entry->path()) >= 0) names.push_back(entry->path().lexically_relative(snapshot));
  }
  return names;
}

std::optional<std::string> RepositoryCache::ReadRef(const std::string& revision) const {
  if (IsSha1(revision)) return revision;
  std::string commit = ReadWholeFile(folder_ / "refs" / revision).value_or("");
  absl::StripAsciiWhitespace(&commit);
  if (!IsSha1(commit)) return std::nullopt;
  return commit;
}

absl::Status RepositoryCache::WriteRef(const std::string& revision,
                                       const std::string& commit) const {
  if (ReadRef(revision) == commit) return absl::OkStatus();
  ASSIGN_OR_RETURN(const AppendFile lock, AppendFile::Lock(locks_ / "refs.lock"));
  // It is written outside refs/, where Python's client would take it for a branch.
  ASSIGN_OR_RETURN(AppendFile ref, AppendFile::Open((folder_ / "ref") += kPartialSuffix));
  RETURN_IF_ERROR(ref.Clear());
  RETURN_IF_ERROR(ref.Append(commit));  // Python's client would not trim a newline.
  return ref.Publish(folder_ / "refs" / revision);
}

absl::Status RepositoryCache::CheckSpace(std::span<const RemoteFile> files) const {
  double needed_bytes = 0;  // The sizes are the server's word, and might overflow an integer.
  for (const RemoteFile& file : files) {
    if (FileBytes(Blob(file)) == file.bytes) continue;
    needed_bytes += file.bytes - std::clamp<int64_t>(FileBytes(Partial(file)), 0, file.bytes);
  }
  if (needed_bytes == 0) return absl::OkStatus();
  RETURN_IF_ERROR(CreateParentFolders(Blob(files[0])));
  std::error_code error;
  const fs::space_info space = fs::space(folder_, error);
  // Some network file systems report no size at all.
  if (error || space.capacity == 0 || space.available >= needed_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the download needs ", FormatBytes(needed_bytes), ", but the disk of ",
                   folder_.string(), " has ", FormatBytes(space.available),
                   " free. Free some space, or set HF_HOME to a larger disk"));
}

absl::Status RepositoryCache::Add(const std::string& commit, const RemoteFile& file,
                                  absl::FunctionRef<absl::Status(PartialBlob&)> download) const {
  ASSIGN_OR_RETURN(const AppendFile lock, AppendFile::Lock(locks_ / (file.hash + ".lock")));
  const fs::path link = Snapshot(commit) / file.name;
  if (FileBytes(link) == file.bytes) return absl::OkStatus();  // The lock's last holder added it.
  if (FileBytes(Blob(file)) != file.bytes) RETURN_IF_ERROR(FillBlob(file, download));

  RETURN_IF_ERROR(CreateParentFolders(link));
  std::error_code error;
  fs::remove(link, error);  // One whose blob was deleted.
  fs::create_symlink(Blob(file).lexically_relative(link.parent_path()), link, error);
  // On a file system without links a snapshot holds the files themselves.
  if (error) fs::rename(Blob(file), link, error);
  return error ? CacheWriteError(link, error) : absl::OkStatus();
}

absl::Status RepositoryCache::FillBlob(
    const RemoteFile& file, absl::FunctionRef<absl::Status(PartialBlob&)> download) const {
  ASSIGN_OR_RETURN(PartialBlob blob, PartialBlob::Open(Partial(file), file));
  const auto complete = [&]() -> absl::Status {
    RETURN_IF_ERROR(download(blob));
    return blob.Publish(Blob(file));
  };
  const bool resumed = blob.bytes() > 0;
  absl::Status status = complete();
  if (absl::IsDataLoss(status) && resumed) {  // The damage may be in what the last run left.
    RETURN_IF_ERROR(blob.Clear());
    status = complete();
  }
  if (!absl::IsDataLoss(status)) return status;
  std::error_code ignored;
  fs::remove(Partial(file), ignored);
  return absl::DataLossError(absl::StrCat(
      status.message(), ". It was discarded: start again, and if this repeats check any proxy"));
}

}  // namespace nibble
