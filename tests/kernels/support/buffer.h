// Device memory that shows stray writes, missing writes and stray reads.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "kernels/spec/device.h"

namespace nibble::test {

enum class Alignment {
  kWide,     // 256 bytes, as Device::Allocate gives.
  kElement,  // Only what the element type needs.
};

// Poison is NaN in every floating-point type, and negative in every integer type.
bool IsPoison(std::span<const std::byte> bytes);
template <class T>
bool IsPoison(const T& value) {
  return IsPoison(std::span<const std::byte>(std::as_bytes(std::span(&value, 1))));
}

class GuardedBytes {
 public:
  GuardedBytes(Device& device, size_t bytes, size_t offset_bytes);

  std::span<std::byte> span() const;
  void Write(std::span<const std::byte> bytes) const;
  void Read(std::span<std::byte> bytes) const;

 private:
  Device* device_;
  size_t offset_, size_;
  Array<std::byte> memory_;
};

// An array between two bands of poison. It converts to the spans that kernels take.
template <class T>
class Buffer {
 public:
  // Full of poison.
  Buffer(Device& device, size_t count, Alignment alignment = Alignment::kWide)
      : memory_(device, count * sizeof(T), alignment == Alignment::kWide ? 0 : alignof(T)) {}
  Buffer(Device& device, const std::vector<T>& values, Alignment alignment = Alignment::kWide)
      : Buffer(device, values.size(), alignment) {
    Write(values);
  }

  std::span<std::byte> bytes() const { return memory_.span(); }
  std::span<T> span() const {
    return {reinterpret_cast<T*>(bytes().data()), bytes().size() / sizeof(T)};
  }
  operator std::span<T>() const { return span(); }
  operator std::span<const T>() const { return span(); }

  void Write(const std::vector<T>& values) const {
    memory_.Write(std::as_bytes(std::span(values)));
  }
  // Waits for the device. Fails the test if either band was written to.
  std::vector<T> Read() const {
    std::vector<T> values(span().size());
    memory_.Read(std::as_writable_bytes(std::span(values)));
    return values;
  }

 private:
  GuardedBytes memory_;
};

}  // namespace nibble::test
