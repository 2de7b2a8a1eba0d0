// Causal grouped-query attention (GQA) over a paged KV cache. All spans are device memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/float16.h"
#include "kernels/spec/validated.h"

namespace nibble {

// How the cache stores an element of a key or a value. Code that depends on it switches over it
// with no default, so that a new format fails to compile wherever it is not handled.
enum class KvFormat {
  kBf16,
  // A byte holds ToE4M3(element * (1 / scale)), of an element that was rounded to bf16 first. Each
  // head's keys have a scale, and so have its values. Queries and weights stay in bf16.
  kFp8,
};

constexpr size_t BytesOf(KvFormat format) {
  switch (format) {
    case KvFormat::kBf16:
      return sizeof(Bf16);
    case KvFormat::kFp8:
      return 1;
  }
  return 0;
}

// The shape of one layer's keys and values. Each device chooses the order within a page. Memory to
// which no key was appended may hold anything, NaN included.
struct CacheShape {
  int pages;
  int page_tokens;  // It must be Device::page_tokens().
  int kv_heads;
  int head_dim;  // At most 512, and a multiple of 8, or of 16 in FP8.
  KvFormat format = KvFormat::kBf16;

  absl::Status Validate() const;
  size_t elements() const;  // pages * page_tokens * kv_heads * head_dim * 2
  size_t bytes() const { return elements() * BytesOf(format); }
};

// Writes each token's key and value to its place in the cache.
struct CacheAppendParams {
  using Buffers = struct CacheAppendBuffers;
  static constexpr char kName[] = "cache append";

  int tokens;
  CacheShape cache;

  absl::Status Validate() const;
  size_t output_bytes() const { return cache.bytes(); }
};
using CacheAppendSpec = Validated<CacheAppendParams>;
struct CacheAppendBuffers {
  std::span<const Bf16> k, v;  // [tokens][kv_heads][head_dim]
  // [tokens]. This is the slot mapping: a token's place is page * page_tokens + its offset within
  // the page, or -1 if it is not to be stored.
  std::span<const int32_t> places;
  std::span<std::byte> cache;  // [CacheShape::bytes()]
  // [keys, values][kv_heads], for KvFormat::kFp8 alone. They are positive, and no kernel writes
  // them. If there are none, each is 1.
  std::span<const float> scales{};

  absl::Status Check(const CacheAppendParams& params) const;
};

// The consecutive tokens of one sequence in a step.
struct alignas(16) AttentionRow {
  int32_t first_token;     // Its index among the step's tokens.
  int32_t tokens;          // 0 marks a padding row, whose output is not written.
  int32_t first_position;  // Unless rows are `chained`, earlier steps appended all before it.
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
  // Row i < decode_rows begins at token i * width, and takes the decode kernel (split-KV). It has
  // up to `width` tokens. Later rows take the prefill kernel, whatever their length.
  int decode_rows;
  int page_entries;  // The size of `pages`, of which the rows may use any part.
  int query_heads;   // A multiple of kv_heads.
  CacheShape cache;
  float scale;
  int window = 0;  // The sliding window, or 0 for full attention.
  // Whether decode rows may be consecutive tokens of one sequence, so that one row attends to a key
  // that this step appends for another. The cache is then not readable early (early_read.h).
  bool chained = false;
  // It is above 1 only where all rows are decode rows, of a token and its drafts. In deterministic
  // mode, each token then gets the bits that it would get in a row of its own.
  int width = 1;
  // Whether a token of a decode row also sees the row's later tokens, as far as the window reaches.
  bool two_way = false;

  absl::Status Validate() const;
  size_t output_elements() const;
};
using AttentionSpec = Validated<AttentionParams>;
struct AttentionBuffers {
  std::span<const Bf16> q;           // [tokens][query_heads][head_dim]
  std::span<const std::byte> cache;  // [CacheShape::bytes()]
  std::span<const AttentionRow> rows;
  std::span<const int32_t> pages;
  std::span<Bf16> y;                // [tokens][query_heads][head_dim]
  std::span<const float> scales{};  // As in CacheAppendBuffers.
  // [query_heads], or empty. A head's sink is one more score in its softmax, which is not scaled
  // and has a value of zero. No kernel writes them.
  std::span<const float> sinks{};
  // [tokens], or empty: the last position that each token of a prefill row sees. It is the token's
  // own or a later one in the cache, and never falls within a row. The window limits only the past.
  std::span<const int32_t> last_seen{};

  absl::Status Check(const AttentionParams& params) const;
};

}  // namespace nibble
