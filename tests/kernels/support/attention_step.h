#pragma once

#include <vector>

#include "kernels/reference/expected.h"
#include "kernels/spec/device.h"
#include "tests/kernels/support/random.h"

namespace nibble::test {

struct AttentionHeads {
  int kv_heads, group, head_dim;
  int window = 0;
  int width = 1;  // As AttentionParams has these two.
  bool two_way = false;
  KvFormat format = KvFormat::kBf16;
  std::vector<float> scales, sinks;  // As in AttentionBuffers.
};

// Random keys, values and queries for every position of a sequence.
struct Sequence {
  Sequence(const AttentionHeads& heads, int length, Random& random);
  // This one is quick to make at any length. Only its last positions have queries.
  Sequence(const AttentionHeads& heads, int length, int queries, Random& random);

  int first_query = 0;        // The position at which q begins.
  std::vector<Bf16> q, k, v;  // [positions][heads][head_dim]
};

// One row of a step. Without a sequence it is padding.
struct Chunk {
  const Sequence* sequence = nullptr;
  int first_position = 0, tokens = 0;
};

// Fills a poisoned cache through shuffled pages, and runs one step of attention. Returns each
// chunk's output, and fails the test if that of padding was written. Pages that lie wholly before
// a chunk's window are not filled, and their entries are -1. A chunk that continues the one
// before shares its page table, which makes the step chained.
std::vector<std::vector<Bf16>> RunAttention(Device& device, const AttentionHeads& heads,
                                            const std::vector<Chunk>& chunks, int decode_rows,
                                            const std::vector<int32_t>& last_seen = {});

// For `queries`, see reference::Attention.
reference::Values ExpectedAttention(const AttentionHeads& heads, const Chunk& chunk,
                                    std::span<const int> queries = {});

}  // namespace nibble::test
