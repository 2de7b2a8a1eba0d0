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

// Uninitialized, so that the system commits each page only when it is touched.
// RESOURCE_EXHAUSTED above `room_bytes`, since the system itself would promise far more.
absl::StatusOr<std::shared_ptr<void>> AllocateHost(size_t bytes, size_t room_bytes);

// Working memory that only grows, so that a steady load allocates nothing.
class Scratch {
 public:
  // Ends the life of what it returned before. New memory is zero.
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
