#include "server/hub/cache.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <map>
#include <random>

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

// A partial file that nothing has written to for this long has lost its process. It is twice the
// longest wait for a rate limit.
constexpr std::chrono::minutes kAbandonedAfter(10);

// A name for a partial file of `path` that no other process uses, even on another host.
fs::path PrivatePartial(fs::path path) {
  std::random_device random;
  return path += absl::StrCat(".", absl::Hex(random()), absl::Hex(random()), kPartialSuffix);
}

// Every process's partial files of `blob`, the longest first.
std::vector<fs::path> PartialsOf(const fs::path& blob) {
  std::multimap<int64_t, fs::path, std::greater<>> by_size;
  std::error_code error;
  for (fs::directory_iterator entry(blob.parent_path(), error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.starts_with(blob.filename().string()) && name.ends_with(kPartialSuffix)) {
      by_size.emplace(FileBytes(entry->path()), entry->path());
    }
  }
  std::vector<fs::path> partials;
  for (const auto& [bytes, path] : by_size) partials.push_back(path);
  return partials;
}

// Without a lock, two processes that appended to one file would spoil it unnoticed, since each
// hashes only what it writes. So each resumes in a private copy of the furthest download.
fs::path ForkPartial(const fs::path& blob) {
  const std::vector<fs::path> others = PartialsOf(blob);
  fs::path own = PrivatePartial(blob);
  std::error_code ignored;  // A failure here costs only time or space.
  if (!others.empty()) fs::copy_file(others.front(), own, ignored);
  for (const fs::path& other : others) {
    if (fs::last_write_time(other, ignored) < fs::file_time_type::clock::now() - kAbandonedAfter) {
      fs::remove(other, ignored);
    }
  }
  return own;
}

}  // namespace

RepositoryCache::RepositoryCache(const fs::path& cache, const std::string& repository)
    : folder_(cache / ("models--" + absl::StrReplaceAll(repository, {{"/", "--"}}))),
      locks_(cache / ".locks" / folder_.filename()) {}

fs::path RepositoryCache::Snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

fs::path RepositoryCache::Scratch() const { return PrivatePartial(folder_ / "headers"); }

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
  // It is written outside refs/, where Python's client would take it for a branch.
  ASSIGN_OR_RETURN(AppendFile ref, AppendFile::Open(PrivatePartial(folder_ / "ref")));
  RETURN_IF_ERROR(ref.Append(commit));  // Python's client would not trim a newline.
  return ref.Publish(folder_ / "refs" / revision);
}

absl::Status RepositoryCache::CheckSpace(std::span<const RemoteFile> files) const {
  // The sizes come from the server, and their sum might overflow an integer.
  double needed_bytes = 0;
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
  ASSIGN_OR_RETURN(const std::optional<AppendFile> lock,
                   AppendFile::Lock(locks_ / (file.hash + ".lock")));
  const fs::path link = Snapshot(commit) / file.name;
  const auto is_whole = [&](const fs::path& path) { return FileBytes(path) == file.bytes; };
  std::error_code error;
  if (!is_whole(link) && !is_whole(Blob(file))) {
    const absl::Status filled =
        FillBlob(file, lock ? Partial(file) : ForkPartial(Blob(file)), download);
    // Without locks, a process that finishes first removes the partial files of the others.
    if (!is_whole(link) && !is_whole(Blob(file))) RETURN_IF_ERROR(filled);
    for (const fs::path& partial : PartialsOf(Blob(file))) fs::remove(partial, error);
  }
  if (is_whole(link)) return absl::OkStatus();  // Another process has added it.

  RETURN_IF_ERROR(CreateParentFolders(link));
  const fs::path target = Blob(file).lexically_relative(link.parent_path());
  // The link is renamed into place, since a damaged one may be there already.
  const fs::path staged = PrivatePartial(link);
  fs::create_symlink(target, staged, error);
  // On a file system without links a snapshot holds the files themselves.
  fs::rename(error ? Blob(file) : staged, link, error);
  return error && !is_whole(link) ? CacheWriteError(link, error) : absl::OkStatus();
}

absl::Status RepositoryCache::FillBlob(
    const RemoteFile& file, const fs::path& partial,
    absl::FunctionRef<absl::Status(PartialBlob&)> download) const {
  ASSIGN_OR_RETURN(PartialBlob blob, PartialBlob::Open(partial, file));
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
  fs::remove(partial, ignored);
  return absl::DataLossError(absl::StrCat(
      status.message(), ". It was discarded: start again, and if this repeats check any proxy"));
}

}  // namespace nibble
