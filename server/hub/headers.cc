#include "server/hub/headers.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <span>

#include "backend/checkpoint/gguf/header.h"
#include "backend/checkpoint/gguf/rope_factors.h"
#include "backend/checkpoint/safetensors.h"
#include "server/hub/files.h"

namespace nibble {
namespace {

// A GGUF header does not state its length, so it is fetched in ranges that double from this size.
constexpr int64_t kFirstRangeBytes = 64 << 10;
constexpr uint64_t kMaxRopeFactorBytes = 4096;  // A head of 512 needs a quarter of this.

using Pieces = std::map<int64_t, std::string>;  // By their places in the file.
using ReadRange = absl::FunctionRef<absl::StatusOr<std::string>(int64_t first, int64_t count)>;

// In both formats it is left to the reader of the file to say what is wrong with a header.
absl::StatusOr<Pieces> SafetensorsPieces(int64_t size, ReadRange read) {
  uint64_t length = 0;
  std::string start;
  if (size >= sizeof length) {
    ASSIGN_OR_RETURN(start, read(0, sizeof length));
    std::memcpy(&length, start.data(), sizeof length);
  }
  if (length > 0 && length <= kMaxHeaderBytes && sizeof length + length <= size) {
    ASSIGN_OR_RETURN(start, read(0, static_cast<int64_t>(sizeof length + length)));
  }
  return Pieces{{0, start}};
}

absl::StatusOr<Pieces> GgufPieces(int64_t size, ReadRange read) {
  Pieces pieces;
  std::string& start = pieces[0];
  const auto parse = [&] { return gguf::Header::Parse(std::as_bytes(std::span(start)), size, ""); };
  absl::StatusOr<gguf::Header> header = parse();
  while (absl::IsOutOfRange(header.status())) {
    const int64_t done = std::ssize(start);
    ASSIGN_OR_RETURN(const std::string more,
                     read(done, std::min(std::max(done, kFirstRangeBytes), size - done)));
    start += more;
    header = parse();
  }
  if (!header.ok()) return pieces;
  start.resize(header->size);
  const auto factors = header->tensors.find(gguf::kRopeFactors);
  if (factors != header->tensors.end() && factors->second.size > 0 &&
      factors->second.size <= kMaxRopeFactorBytes) {
    const auto first = static_cast<int64_t>(factors->second.offset);
    ASSIGN_OR_RETURN(pieces[first], read(first, static_cast<int64_t>(factors->second.size)));
  }
  return pieces;
}

absl::Status Resize(const std::filesystem::path& path, int64_t size) {
  std::error_code error;
  std::filesystem::resize_file(path, size, error);
  return error ? CacheWriteError(path, error) : absl::OkStatus();
}

}  // namespace

absl::Status FetchHeader(HubClient& hub, const std::string& commit, const std::string& name,
                         const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const RemoteFile remote, hub.Describe(commit, name));
  const auto read = [&](int64_t first, int64_t count) {
    return hub.ReadRange(commit, name, first, count);
  };
  ASSIGN_OR_RETURN(const Pieces pieces, name.ends_with(".gguf")
                                            ? GgufPieces(remote.bytes, read)
                                            : SafetensorsPieces(remote.bytes, read));
  ASSIGN_OR_RETURN(AppendFile file, AppendFile::Open(folder / name));
  for (const auto& [first, bytes] : pieces) {
    RETURN_IF_ERROR(Resize(folder / name, first));
    RETURN_IF_ERROR(file.Append(bytes));
  }
  return Resize(folder / name, remote.bytes);
}

}  // namespace nibble
