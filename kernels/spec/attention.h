// Causal grouped-query attention over a paged cache. All spans are device memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/float16.h"
#include "kernels/spec/validated.h"

namespace nibble {

// One layer's keys and values. The order within a page is the device's own. Memory that no key
// was written to may hold anything, NaN included.
struct CacheShape {
  int pages;
  int page_tokens;  // Device::page_tokens()
  int kv_heads;
  int head_dim;  // A multiple of 8, at most 512.

  absl::Status Validate() const;
  size_t elements() const;  // pages * page_tokens * kv_heads * head_dim * 2
};

// Writes each token's key and value to its place in the cache.
struct CacheAppendParams {
  using Buffers = struct CacheAppendBuffers;
  static constexpr char kName[] = "cache append";

  int tokens;
  CacheShape cache;

  absl::Status Validate() const;
  size_t output_elements() const;
};
using CacheAppendSpec = Validated<CacheAppendParams>;
struct CacheAppendBuffers {
  std::span<const Bf16> k, v;       // [tokens][kv_heads][head_dim]
  std::span<const int32_t> places;  // [tokens]: page * page_tokens + offset, or -1 to skip
  std::span<Bf16> cache;

  absl::Status Check(const CacheAppendParams& params) const;
};

// The consecutive tokens of one sequence in a step.
struct alignas(16) AttentionRow {
  int32_t first_token;     // Index into the step's tokens.
  int32_t tokens;          // 0 marks a padding row, whose output is not written.
  int32_t first_position;  // Unless chained, earlier ones were appended before the upload.
  int32_t first_page;      // Where its page table starts in `pages`.
};

// y = softmax(scale * q K^T) V, where position p sees the cached positions p - window + 1 to p.
// Pages that lie wholly before the window of a row's first token are never read, nor are their
// entries in the page table: both may hold anything.
struct AttentionParams {
  using Buffers = struct AttentionBuffers;
  static constexpr char kName[] = "attention";

  int tokens;
  int rows;
  // Row i < decode_rows is token i alone, or padding: it takes the split-KV form. Later rows take
  // the prefill form, whatever their length.
  int decode_rows;
  int page_entries;  // The size of `pages`, of which the rows may use any part.
  int query_heads;   // A multiple of kv_heads.
  CacheShape cache;
  float scale;
  int window = 0;  // 0 sees everything.
  // Decode rows may be consecutive tokens of one sequence, so that one sees what another appended.
  bool chained = false;

  absl::Status Validate() const;
  size_t output_elements() const;
};
using AttentionSpec = Validated<AttentionParams>;
struct AttentionBuffers {
  std::span<const Bf16> q;  // [tokens][query_heads][head_dim]
  std::span<const Bf16> cache;
  std::span<const AttentionRow> rows;
  std::span<const int32_t> pages;
  std::span<Bf16> y;  // As q.

  absl::Status Check(const AttentionParams& params) const;
};

}  // namespace nibble
