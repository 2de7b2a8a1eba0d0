#include "kernels/cpu/memory.h"

#include <algorithm>
#include <cstring>

namespace nibble::cpu {

absl::StatusOr<std::shared_ptr<void>> AllocateHost(size_t bytes, size_t room_bytes) {
  void* memory = bytes <= room_bytes ? operator new(bytes, kAlignment, std::nothrow) : nullptr;
  if (memory == nullptr) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "cannot allocate ", bytes >> 20, " MiB of memory: the host has room for at most ",
        room_bytes >> 20, " MiB; use a smaller model or cache, or raise the memory limit"));
  }
  return std::shared_ptr<void>(memory, AlignedDelete());
}

void Scratch::Grow(size_t bytes) {
  bytes_ = std::max(bytes, 2 * bytes_);
  memory_.reset(operator new(bytes_, kAlignment));
  std::memset(memory_.get(), 0, bytes_);
}

}  // namespace nibble::cpu
