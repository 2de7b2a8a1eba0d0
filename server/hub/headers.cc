#include "server/hub/headers.h"

#include <algorithm>
#include <cstring>

#include "backend/checkpoint/safetensors.h"
#include "server/hub/files.h"

namespace nibble {

absl::Status FetchHeader(HubClient& hub, const std::string& commit, const std::string& name,
                         const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const RemoteFile remote, hub.Describe(commit, name));
  // The reader of the file says what is wrong with a header that is too long or cut short.
  uint64_t length = 0;
  std::string start;
  if (remote.bytes >= sizeof length) {
    ASSIGN_OR_RETURN(start, hub.ReadStart(commit, name, sizeof length));
    std::memcpy(&length, start.data(), sizeof length);
  }
  if (length > 0 && length <= kMaxHeaderBytes && sizeof length + length <= remote.bytes) {
    ASSIGN_OR_RETURN(start,
                     hub.ReadStart(commit, name, static_cast<int64_t>(sizeof length + length)));
  }
  ASSIGN_OR_RETURN(AppendFile file, AppendFile::Open(folder / name));
  RETURN_IF_ERROR(file.Append(start));
  std::error_code error;
  std::filesystem::resize_file(folder / name, remote.bytes, error);
  return error ? CacheWriteError(folder / name, error) : absl::OkStatus();
}

}  // namespace nibble
