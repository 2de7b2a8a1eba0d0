#pragma once

#include <cstddef>
#include <span>

#include "base/float16.h"
#include "kernels/spec/attention.h"

namespace nibble::cuda {

inline constexpr int kPageTokens = 64;

// One layer's bf16 cache on CUDA. A KV head's part of a page is contiguous:
//
//   page p:  | head 0: keys | head 0: values | head 1: keys | head 1: values | ...
//              [kPageTokens][head_dim] each
struct CacheView {
  Bf16* data;
  int kv_heads, head_dim;

  // Kernels that only read the cache take the same view, so this drops the const.
  static CacheView Of(const CacheShape& shape, std::span<const std::byte> memory) {
    switch (shape.format) {
      case KvFormat::kBf16:
        return {reinterpret_cast<Bf16*>(const_cast<std::byte*>(memory.data())), shape.kv_heads,
                shape.head_dim};
    }
    return {};
  }

  // The elements from a head's keys in a page to its values.
  NIBBLE_HD int values_offset() const { return kPageTokens * head_dim; }
  NIBBLE_HD Bf16* Keys(int page, int head) const {
    return data + (static_cast<size_t>(page) * kv_heads + head) * 2 * values_offset();
  }
  // One token's key or value. `place` is its entry of the slot mapping, and `head` counts the key
  // heads and then the value heads.
  NIBBLE_HD Bf16* At(int place, int head) const {
    const bool is_value = head >= kv_heads;
    return Keys(place / kPageTokens, is_value ? head - kv_heads : head) +
           (is_value ? values_offset() : 0) + place % kPageTokens * head_dim;
  }
};

}  // namespace nibble::cuda
