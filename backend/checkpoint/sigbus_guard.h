#pragma once

#include <cstddef>
#include <span>

namespace nibble {

// While it lives, a SIGBUS within a read-only file mapping does not kill the process. The whole
// mapping is replaced with zeros, and the read that faulted goes on, on whichever thread it was.
class SigbusGuard {
 public:
  struct Slot;

  // `mapping` must be exactly what mmap returned, and must outlive the guard.
  explicit SigbusGuard(std::span<std::byte> mapping);
  SigbusGuard(const SigbusGuard&) = delete;
  SigbusGuard& operator=(const SigbusGuard&) = delete;
  ~SigbusGuard();

  bool faulted() const;

 private:
  Slot* slot_;
};

}  // namespace nibble
