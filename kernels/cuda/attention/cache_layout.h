#pragma once

#include <cstddef>

#include "base/float16.h"

namespace nibble::cuda {

inline constexpr int kPageTokens = 64;

// One layer's cache, as [page][kv head][key or value][token][head_dim].
struct CacheView {
  Bf16* data;
  int kv_heads, head_dim;

  NIBBLE_HD int values_offset() const { return kPageTokens * head_dim; }
  NIBBLE_HD Bf16* Keys(int page, int head) const {
    return data + (static_cast<size_t>(page) * kv_heads + head) * 2 * values_offset();
  }
  // `head` counts the key heads and then the value heads.
  NIBBLE_HD Bf16* At(int place, int head) const {
    const bool is_value = head >= kv_heads;
    return Keys(place / kPageTokens, is_value ? head - kv_heads : head) +
           (is_value ? values_offset() : 0) + place % kPageTokens * head_dim;
  }
};

}  // namespace nibble::cuda
