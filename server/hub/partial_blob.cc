#include "server/hub/partial_blob.h"

#include <openssl/evp.h>

#include <string>
#include <utility>

#include "absl/strings/escaping.h"
#include "base/check.h"

namespace nibble {

PartialBlob::PartialBlob(AppendFile file, RemoteFile expected)
    : file_(std::move(file)),
      expected_(std::move(expected)),
      hash_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  RestartHash();
}

absl::StatusOr<PartialBlob> PartialBlob::Open(const std::filesystem::path& path,
                                              RemoteFile expected) {
  ASSIGN_OR_RETURN(AppendFile file, AppendFile::Open(path));
  PartialBlob blob(std::move(file), std::move(expected));
  std::string buffer(1 << 20, '\0');
  while (true) {
    ASSIGN_OR_RETURN(const size_t count, blob.file_.Read(buffer.data(), buffer.size()));
    if (count == 0) break;
    blob.Hash({buffer.data(), count});
  }
  if (blob.bytes_ > blob.expected_.bytes) RETURN_IF_ERROR(blob.Clear());
  return blob;
}

absl::Status PartialBlob::Append(std::string_view bytes) {
  if (bytes.size() > expected_.bytes - bytes_) {
    return absl::DataLossError(
        absl::StrCat("the server sent more than the ", expected_.bytes, " bytes it announced"));
  }
  RETURN_IF_ERROR(file_.Append(bytes));
  Hash(bytes);
  return absl::OkStatus();
}

absl::Status PartialBlob::Clear() {
  RestartHash();
  return file_.Clear();
}

absl::Status PartialBlob::Publish(const std::filesystem::path& destination) {
  unsigned char digest[EVP_MAX_MD_SIZE];
  unsigned int digest_bytes = 0;
  NIBBLE_CHECK(EVP_DigestFinal_ex(hash_.get(), digest, &digest_bytes) == 1);
  const std::string hash =
      absl::BytesToHexString({reinterpret_cast<const char*>(digest), digest_bytes});
  if (hash != expected_.hash) {
    return absl::DataLossError(
        absl::StrCat("the download's hash is ", hash, ", but should be ", expected_.hash));
  }
  return file_.Publish(destination);
}

void PartialBlob::RestartHash() {
  const bool is_git_blob = IsSha1(expected_.hash);
  NIBBLE_CHECK(EVP_DigestInit_ex(hash_.get(), is_git_blob ? EVP_sha1() : EVP_sha256(), nullptr));
  if (is_git_blob) Hash(absl::StrCat("blob ", expected_.bytes) + '\0');
  bytes_ = 0;
}

void PartialBlob::Hash(std::string_view bytes) {
  NIBBLE_CHECK(EVP_DigestUpdate(hash_.get(), bytes.data(), bytes.size()) == 1);
  bytes_ += bytes.size();
}

}  // namespace nibble
