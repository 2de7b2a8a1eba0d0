// The size checks that come before every launch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "base/status.h"
#include "kernels/spec/adapters.h"
#include "kernels/spec/experts.h"
#include "kernels/spec/linear.h"

namespace nibble {

inline size_t Elements(int a, int b, int c = 1) { return static_cast<size_t>(a) * b * c; }

struct BufferSize {
  const char* name;
  size_t actual, expected;  // Both count the span's elements.
};

// CheckBuffers("add", {{"x", x.size(), count}, {"y", y.size(), count}}) names the first misfit.
inline absl::Status CheckBuffers(const char* kernel, std::initializer_list<BufferSize> buffers) {
  for (const BufferSize& buffer : buffers) {
    if (buffer.actual == buffer.expected) continue;
    return Invalid(kernel, ": buffer '", buffer.name, "' has size ", buffer.actual, ", but needs ",
                   buffer.expected);
  }
  return absl::OkStatus();
}

struct BufferStart {
  const char* name;
  const void* address;
};

// Refuses a buffer that is not aligned for 16-byte accesses.
inline absl::Status CheckAligned(const char* kernel, std::initializer_list<BufferStart> buffers) {
  for (const BufferStart& buffer : buffers) {
    if (reinterpret_cast<uintptr_t>(buffer.address) % 16 == 0) continue;
    return Invalid(kernel, ": buffer '", buffer.name, "' must start at a multiple of 16 bytes");
  }
  return absl::OkStatus();
}

// Refuses weights that are null, or of another shape or format.
absl::Status CheckWeights(const char* kernel, const Matrix* weights, const MatrixShape& expected);
// Checks the adapters of `parts` matrices that share an input and have params.rows rows in all.
absl::Status CheckLowRank(const LowRankParams& params, const LowRankBuffers& buffers, size_t parts);
// Refuses a bank that is null, or of another shape or kind.
absl::Status CheckBank(const char* kernel, const Bank* bank, const BankShape& expected);

}  // namespace nibble
