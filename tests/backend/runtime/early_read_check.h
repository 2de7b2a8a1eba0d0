#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "kernels/spec/operations.h"

namespace nibble::test {

// Checks a device's work, in the order that it runs, against kernels/spec/early_read.h. Only a GPU
// reads early, and there a breach is a race that a test would seldom see.
class EarlyReadCheck {
 public:
  // Follows an upload into any part of `allocation`, which is a whole block of device memory.
  void Uploaded(std::span<const std::byte> allocation);
  void Freed(const std::byte* allocation) { uploaded_.erase(allocation); }

  // Precedes each kernel. It fails if an earlier kernel wrote what this one may read early.
  absl::Status Check(const AnyOperation& operation);
  // Follows each kernel.
  void Ran(const AnyOperation& operation);

 private:
  bool IsAsUploaded(std::span<const std::byte> bytes) const;

  // Each allocation that has had an upload, as it was after the last.
  std::map<const std::byte*, std::vector<std::byte>, std::greater<>> uploaded_;
  // The first_cell of each recurrent layer that has run since the last upload.
  std::set<int> advanced_layers_;
};

}  // namespace nibble::test
