#pragma once

#include <span>

#include "kernels/reference/expected.h"
#include "kernels/spec/attention.h"

namespace nibble::reference {

// The output for the last tokens of one sequence. `q` is [tokens][query_heads][head_dim], and `k`
// and `v` are [positions][kv_heads][head_dim], from position 0 and without pages. Of `params`, only
// the heads, the scale, the window and the cache's format count. A device may round its
// probabilities to bf16.
//
// `scales` and `sinks` are as in AttentionBuffers. Unless `queries` is empty, the result has only
// those heads, which count as token * query_heads + head.
Values Attention(const AttentionParams& params, std::span<const Bf16> q, std::span<const Bf16> k,
                 std::span<const Bf16> v, std::span<const float> scales = {},
                 std::span<const int> queries = {}, std::span<const float> sinks = {});

}  // namespace nibble::reference
