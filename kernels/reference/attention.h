#pragma once

#include <span>

#include "kernels/reference/expected.h"
#include "kernels/spec/attention.h"

namespace nibble::reference {

// The output for the last tokens of one sequence. `q` is [tokens][query_heads][head_dim], and `k`
// and `v` are [positions][kv_heads][head_dim], from position 0 and without pages. Of `params`, only
// the heads, the scale and the window count. A device may round its probabilities to bf16.
Values Attention(const AttentionParams& params, std::span<const Bf16> q, std::span<const Bf16> k,
                 std::span<const Bf16> v);

}  // namespace nibble::reference
