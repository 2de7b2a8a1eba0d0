#pragma once

namespace nibble::cuda {

// What launches are planned against.
struct GpuLimits {
  int multiprocessors;
  int block_shared_bytes;           // The most that one block may have.
  int multiprocessor_shared_bytes;  // For all its blocks; the driver takes 1 KB of it for each.
  // A kernel may start, and load its weights, while the one before it still runs.
  bool overlap;

  // Each kernel of a decode step asks for this much, and for at least a block on
  // every multiprocessor. Exactly two then fit, so a block that ends makes room for one block of a
  // later kernel, and that kernel's work spreads evenly.
  int half_shared_bytes() const { return multiprocessor_shared_bytes / 2 - 2048; }
  // False where half is too little for a useful ring. Plans, and so bits, ignore `overlap`.
  bool takes_halves() const { return half_shared_bytes() >= 96 << 10; }
};

// The device's scratch memory, which kernels use within one launch.
inline constexpr int kScratchBytes = 32 << 20;
inline constexpr int kPaddingBytes = 16 << 20;  // For inputs whose columns do not fill tiles.
inline constexpr int kArrivalCounters = 4096;

}  // namespace nibble::cuda
