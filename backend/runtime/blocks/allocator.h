#pragma once

#include <cstddef>

#include "kernels/spec/device.h"

namespace nibble {

// Allocates arrays, and adds up their sizes. Without a device it only does the latter.
struct Allocator {
  template <class T>
  absl::Status operator()(Array<T>& array, size_t count) {
    bytes += count * sizeof(T);
    if (device == nullptr || count == 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(array, device->Allocate<T>(count));
    return absl::OkStatus();
  }

  Device* device = nullptr;
  size_t bytes = 0;
};

}  // namespace nibble
