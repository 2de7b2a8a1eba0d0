#pragma once

#include <memory>

#include "kernels/spec/device.h"

namespace nibble {

namespace cpu {
inline constexpr int kPageTokens = 16;
}  // namespace cpu

// The host as a Device. Work runs on `threads` threads, the caller's among them, and is done when
// Execute returns; 0 takes one for each usable core. Results are the same bit for bit whatever the
// thread count, and however tokens are batched. Memory is committed only when first touched.
absl::StatusOr<std::unique_ptr<Device>> OpenCpuDevice(int threads);

}  // namespace nibble
