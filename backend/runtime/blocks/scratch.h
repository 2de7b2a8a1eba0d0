#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/model/model_spec.h"
#include "backend/runtime/blocks/allocator.h"
#include "kernels/spec/device.h"

namespace nibble {

// The activations between kernels. Each has room for max_batch_tokens tokens of the widest layer,
// and is empty if no layer needs it. A block takes the first part, and may overwrite any but
// `layer_inputs`. A recurrence's projections go to `query`, `gate`, `key` and `value`, and queries
// with gates to `gate`.
struct Scratch {
  static absl::StatusOr<Scratch> Create(Device& device, const ModelSpec& spec, int max_tokens);
  static absl::StatusOr<Scratch> Create(Allocator& allocate, const ModelSpec& spec, int max_tokens);

  Array<Bf16> hidden;           // [tokens][hidden_size]
  Array<Bf16> query, attended;  // [tokens][query_heads][head_dim]
  Array<Bf16> key, value;       // [tokens][kv_heads][head_dim]
  Array<Bf16> gate, up;         // [tokens][width]
  Array<Bf16> layer_inputs;     // [tokens][layers][size], from the embedding to the last layer

  // These are for a MoE layer. After a pass, `selected` holds the last such layer's routes.
  Array<Bf16> mixed;        // [tokens][hidden_size]
  Array<float> scores;      // [tokens][experts]
  Array<int32_t> selected;  // [tokens][top_k]
  Array<float> routing;     // [tokens][top_k]
  // These are for its expert kernels.
  Array<int32_t> offsets;          // [experts + 1]
  Array<int32_t> sources, places;  // [tokens][top_k]
  Array<Bf16> gated;               // [tokens][top_k][width]
  Array<float> parts;              // [tokens][top_k][hidden_size]
  Array<std::byte> workspace;      // BankProduct::workspace_bytes() of either bank
};

}  // namespace nibble
