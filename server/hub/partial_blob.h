#pragma once

#include <openssl/types.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

#include "server/hub/files.h"
#include "server/hub/names.h"

namespace nibble {

// A file on its way into the cache, hashed as it grows. What it holds outlives the process, for the
// next run to resume. No other process may write to its path.
class PartialBlob {
 public:
  // Takes up whatever an earlier run left at `path`.
  static absl::StatusOr<PartialBlob> Open(const std::filesystem::path& path, RemoteFile expected);

  const RemoteFile& expected() const { return expected_; }
  int64_t bytes() const { return bytes_; }

  // DATA_LOSS if the file would grow past its expected size.
  absl::Status Append(std::string_view bytes);
  absl::Status Clear();
  // Moves the file to `destination` if its hash is right, and is DATA_LOSS if not.
  absl::Status Publish(const std::filesystem::path& destination);

 private:
  PartialBlob(AppendFile file, RemoteFile expected);

  void RestartHash();
  void Hash(std::string_view bytes);

  AppendFile file_;
  RemoteFile expected_;
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash_;
  int64_t bytes_ = 0;
};

}  // namespace nibble
