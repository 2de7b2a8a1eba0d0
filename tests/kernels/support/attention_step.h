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
};

// Random keys, values and queries for every position of a sequence.
struct Sequence {
  Sequence(const AttentionHeads& heads, int length, Random& random);

  std::vector<Bf16> q, k, v;  // [length][heads][head_dim]
};

// One row of a step. Without a sequence it is padding.
struct Chunk {
  const Sequence* sequence = nullptr;
  int first_position = 0, tokens = 0;
};

// Fills a poisoned cache through shuffled pages, and runs one step of attention. Returns each
// chunk's output, and fails the test if that of padding was written. Pages that lie wholly before
// a chunk's window are not filled, and their entries are -1. Chunks of one sequence in a row share
// a page table, which makes the step chained.
std::vector<std::vector<Bf16>> RunAttention(Device& device, const AttentionHeads& heads,
                                            const std::vector<Chunk>& chunks, int decode_rows);

reference::Values ExpectedAttention(const AttentionHeads& heads, const Chunk& chunk);

}  // namespace nibble::test
