#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/hub/names.h"
#include "server/hub/partial_blob.h"

namespace nibble {

// One repository's part of the cache that Hugging Face's Python client also uses:
//
//   blobs/HASH               a file's content, complete and checked
//   snapshots/COMMIT/NAME    a link to a blob
//   refs/REVISION            the commit that a branch or tag last meant
//
// Each appears in one atomic step, so the process may die at any moment, and several processes may
// share the cache. Where the file system has no locks, each of them may download the same file.
// Commits, revisions, names and hashes must have passed the checks of names.h.
class RepositoryCache {
 public:
  RepositoryCache(const std::filesystem::path& cache, const std::string& repository);

  std::filesystem::path Snapshot(const std::string& commit) const;
  // Returns a path for a temporary folder, which no other process uses.
  std::filesystem::path Scratch() const;
  // The names of the files that a snapshot holds.
  std::vector<std::string> Files(const std::string& commit) const;

  // Returns the commit that a branch or tag last meant. A revision that is a commit is returned as
  // it is.
  std::optional<std::string> ReadRef(const std::string& revision) const;
  absl::Status WriteRef(const std::string& revision, const std::string& commit) const;

  // Fails unless the disk can hold what is still missing of these files.
  absl::Status CheckSpace(std::span<const RemoteFile> files) const;

  // Puts a file in a snapshot. Calls `download`, which completes the blob, only if the cache does
  // not have the content yet.
  absl::Status Add(const std::string& commit, const RemoteFile& file,
                   absl::FunctionRef<absl::Status(PartialBlob&)> download) const;

 private:
  std::filesystem::path Blob(const RemoteFile& file) const;
  std::filesystem::path Partial(const RemoteFile& file) const;
  absl::Status FillBlob(const RemoteFile& file, const std::filesystem::path& partial,
                        absl::FunctionRef<absl::Status(PartialBlob&)> download) const;

  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace nibble
