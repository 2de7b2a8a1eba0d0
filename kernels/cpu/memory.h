#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>

#include "base/status.h"

namespace nibble::cpu {

inline constexpr std::align_val_t kAlignment{256};

struct AlignedDelete {
  void operator()(void* memory) const { operator delete(memory, kAlignment); }
};

// The memory is uninitialized, so that the system commits each page only when it is touched. A size
// above `room_bytes` gets RESOURCE_EXHAUSTED, since the system itself would overcommit.
absl::StatusOr<std::shared_ptr<void>> AllocateHost(size_t bytes, size_t room_bytes);

// Working memory that only grows, so that a steady load allocates nothing.
class Scratch {
 public:
  // This invalidates the pointer that it returned before. Memory that it adds is zero.
  template <class T>
  T* Get(size_t count) {
    static_assert(std::is_trivially_copyable_v<T>);
    if (count * sizeof(T) > bytes_) Grow(count * sizeof(T));
    return static_cast<T*>(memory_.get());
  }

 private:
  void Grow(size_t bytes);

  std::unique_ptr<void, AlignedDelete> memory_;
  size_t bytes_ = 0;
};

}  // namespace nibble::cpu
