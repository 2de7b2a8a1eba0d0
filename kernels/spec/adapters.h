// The kernels that let a step's tokens use different LoRA adapters. All spans are device memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/float16.h"
#include "kernels/spec/validated.h"

namespace nibble {

inline constexpr int kNoAdapter = -1;
inline constexpr int kMaxRank = 128;
inline constexpr int kRankStep = 16;         // Ranks are padded with zeros to a multiple of this.
inline constexpr int kLowRankAlignment = 8;  // An adapted matrix's columns are a multiple of it.

// What one adapter adds to one matrix: scale * b a. Both start at a multiple of 16 bytes.
struct LowRank {
  const Bf16* a = nullptr;  // [rank][columns]
  const Bf16* b = nullptr;  // [rows][rank]
  int32_t rank = 0;         // 0 if the adapter leaves the matrix alone.
  float scale = 0;
};

// Some of the tokens that have one adapter, or none.
struct AdapterGroup {
  static constexpr int kMaxTokens = 32;

  int32_t adapter, count;
  int32_t tokens[kMaxTokens];
};

// y[t] += scale * b (a x[t]), with the factors of the token's adapter, and sums in fp32. A
// device may round (a x[t]) to bf16. A token's bits do not depend on its group. The caller
// guarantees that tokens and adapters are in range, that no token is in two groups, and that no
// rank is above `max_rank`.
struct LowRankParams {
  using Buffers = struct LowRankBuffers;
  static constexpr char kName[] = "low rank";

  static constexpr int kSegmentColumns = 1024;  // A device may split K at this many columns.

  int tokens, groups, adapters;
  int rows, columns, max_rank;

  absl::Status Validate() const;
  size_t output_elements() const;
  size_t workspace_floats() const;  // tokens * max_rank for each segment.
};
using LowRankSpec = Validated<LowRankParams>;
struct LowRankBuffers {
  std::span<const Bf16> x;               // [tokens][columns], from a multiple of 16 bytes
  std::span<const AdapterGroup> groups;  // No kernel may write these two.
  std::span<const LowRank> factors;      // [adapters]
  std::span<float> workspace;
  std::span<Bf16> y;  // [tokens][rows], from a multiple of 16 bytes

  absl::Status Check(const LowRankParams& params) const;
};

// y[i] = x[i] for each row whose token has this adapter. Row i is token sources[i], or token i if
// there are no sources. Rows are counted in units of two bytes, whatever they hold.
struct TakeRowsParams {
  using Buffers = struct TakeRowsBuffers;
  static constexpr char kName[] = "take rows";

  int tokens, rows, units, adapter;
  bool has_sources = false;

  absl::Status Validate() const;
  size_t output_bytes() const;
};
using TakeRowsSpec = Validated<TakeRowsParams>;
struct TakeRowsBuffers {
  std::span<const std::byte> x;
  std::span<const int32_t> adapters;  // [tokens]
  std::span<const int32_t> sources;   // [rows], or empty
  std::span<std::byte> y;

  absl::Status Check(const TakeRowsParams& params) const;
};

}  // namespace nibble
