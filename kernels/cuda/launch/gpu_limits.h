#pragma once

#include <cstddef>
#include <cstdint>

namespace nibble::cuda {

// What launches are planned against.
struct GpuLimits {
  int sm_count;
  int block_shared_bytes;  // The most that one block may have.
  int sm_shared_bytes;     // For all its blocks; the driver takes 1 KB of it for each.
  // A kernel may start, and load its weights, while the one before it still runs.
  bool pdl;
  bool wgmma = false;  // With it come the tensor copy engine and transaction barriers.
  // A token's sums take an order that does not depend on what else a launch holds.
  bool deterministic = false;
  size_t memory_bytes = SIZE_MAX;  // If less than the GPU has.

  // Each kernel of a decode step asks for this much, and for at least a block on every
  // multiprocessor. Exactly two then fit, so a block that ends makes room for one block of a later
  // kernel, and that kernel's work spreads evenly.
  int half_shared_bytes() const { return sm_shared_bytes / 2 - 4096; }
  // This fits beside one of those but not beside itself, so it spreads evenly after any kernel.
  int larger_half_bytes() const { return sm_shared_bytes / 2; }
  // False where half is too little for a useful ring. Plans, and so bits, ignore `overlap`.
  bool takes_halves() const { return half_shared_bytes() >= 96 << 10; }
};

inline constexpr GpuLimits kL4Limits{.sm_count = 58,
                                     .block_shared_bytes = 99 << 10,
                                     .sm_shared_bytes = 100 << 10,
                                     .pdl = false,
                                     .memory_bytes = size_t{23034} << 20};

// The device's scratch memory, which kernels use within one launch.
inline constexpr int kScratchBytes = 32 << 20, kMailboxBytes = 64 << 20;
inline constexpr uint32_t kEmptyMail = ~0u;
inline constexpr int kPaddingBytes = 16 << 20;   // For inputs whose columns do not fill tiles.
inline constexpr int kReorderBytes = 128 << 20;  // For those of matrices with a column order.
inline constexpr int kArrivalCounters = 4096;
inline constexpr int kMaxNormTokens = 1 << 18;

}  // namespace nibble::cuda
