#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace nibble::cuda {

// The resources and features of a GPU, against which launches are planned.
struct GpuLimits {
  int sm_count;
  int block_shared_bytes;  // The most shared memory that one block may have.
  int sm_shared_bytes;     // An SM's shared memory, of which the driver takes 1 KB for each block.
  bool pdl;                // Whether kernels overlap, by programmatic dependent launch.
  bool wgmma = false;      // Whether the kernels have wgmma, and with it TMA and mbarriers.
  // Whether a token's sums must take an order that does not depend on the rest of the batch.
  bool deterministic = false;
  size_t memory_bytes = SIZE_MAX;  // A cap on allocations, for imitating a smaller GPU.
  bool fp8_activations = false;    // As in CudaOptions.

  // The two sizes of dynamic shared memory that decode kernels ask for. SmSharing explains them.
  int half_shared_bytes() const { return sm_shared_bytes / 2 - 4096; }
  int larger_half_bytes() const { return sm_shared_bytes / 2; }
  // Whether half an SM's shared memory holds a useful ring of stages. This ignores `pdl`, so that
  // plans, and with them the results' bits, are the same with and without overlap.
  bool takes_halves() const { return half_shared_bytes() >= 96 << 10; }
};

inline constexpr GpuLimits kL4Limits{.sm_count = 58,
                                     .block_shared_bytes = 99 << 10,
                                     .sm_shared_bytes = 100 << 10,
                                     .pdl = false,
                                     .memory_bytes = size_t{23034} << 20};

// The cards that --gpu-limits imitates. None of them has wgmma.
struct Card {
  std::string_view name;
  GpuLimits limits;
};
inline constexpr Card kOtherCards[] = {
    {"l4", kL4Limits},
    {"a100",
     {.sm_count = 108,
      .block_shared_bytes = 163 << 10,
      .sm_shared_bytes = 164 << 10,
      .pdl = false,
      .memory_bytes = size_t{40960} << 20}},
    {"rtx5090",
     {.sm_count = 170,
      .block_shared_bytes = 99 << 10,
      .sm_shared_bytes = 100 << 10,
      .pdl = true,
      .memory_bytes = size_t{32607} << 20}},
    {"b200",
     {.sm_count = 148,
      .block_shared_bytes = 227 << 10,
      .sm_shared_bytes = 228 << 10,
      .pdl = true,
      .memory_bytes = size_t{183359} << 20}},
};

// The sizes of the buffers that a device keeps for its kernels. Queue describes most of them.
inline constexpr int kScratchBytes = 32 << 20, kMailboxBytes = 64 << 20;
inline constexpr int kArrivalCounters = 4096;
inline constexpr int kMaxNormTokens = 1 << 18;
// These hold a copy of a product's input: one that is padded to whole tiles, and one that is
// permuted into a matrix's column order or rounded to FP8.
inline constexpr int kPaddingBytes = 16 << 20, kReorderBytes = 128 << 20;

// Each word of an empty mailbox (arch/mailbox.cuh).
inline constexpr uint32_t kEmptyMail = ~0u;

}  // namespace nibble::cuda
