#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/float16.h"
#include "kernels/spec/attention.h"

namespace nibble::cuda {

inline constexpr int kPageTokens = 64;

// An element of a cache in KvFormat::kFp8.
enum class Fp8 : uint8_t {};

// Where one layer's keys and values lie on CUDA. A KV head's part of a page is contiguous:
//
//   page p:  | head 0: keys | head 0: values | head 1: keys | head 1: values | ...
//              [kPageTokens][head_dim] each
//
// An `Element` is Bf16 or Fp8.
struct CacheView {
  void* data;
  int kv_heads, head_dim;

  // The elements from a head's keys in a page to its values.
  NIBBLE_HD int values_offset() const { return kPageTokens * head_dim; }
  template <class Element>
  NIBBLE_HD Element* Keys(int page, int head) const {
    return static_cast<Element*>(data) +
           (static_cast<size_t>(page) * kv_heads + head) * 2 * values_offset();
  }
  // One token's key or value. `place` is its entry of the slot mapping, and `head` counts the key
  // heads and then the value heads.
  template <class Element>
  NIBBLE_HD Element* At(int place, int head) const {
    const bool is_value = head >= kv_heads;
    return Keys<Element>(place / kPageTokens, is_value ? head - kv_heads : head) +
           (is_value ? values_offset() : 0) + place % kPageTokens * head_dim;
  }
};

// A cache with its format, for the kernels that take either.
struct ScaledCache : CacheView {
  KvFormat format;
  const float* scales;

  // Kernels that only read the cache take the same view, so this drops the const.
  NIBBLE_HD static ScaledCache Of(const CacheShape& shape, std::span<const std::byte> memory,
                                  std::span<const float> scales = {}) {
    return {{const_cast<std::byte*>(memory.data()), shape.kv_heads, shape.head_dim},
            shape.format,
            scales.empty() ? nullptr : scales.data()};
  }

  // `head` counts as it does for At.
  NIBBLE_HD float Scale(int head) const { return scales != nullptr ? scales[head] : 1; }
};

}  // namespace nibble::cuda
