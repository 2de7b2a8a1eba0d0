#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

namespace nibble::cuda {

// Weights, most often of a later product, that a kernel prefetches into L2 while the memory would
// be idle. The chunks are spread over the whole matrix, so that the later product keeps the memory
// busy with the rest while it uses them.
struct Lookahead {
  static constexpr int kChunkBytes = 4608;

  static Lookahead Of(std::span<const std::byte> weights, size_t wanted_bytes) {
    const size_t chunks = std::min(weights.size(), wanted_bytes) / kChunkBytes;
    if (chunks == 0) return {};
    return {weights.data(), static_cast<int>(chunks),
            static_cast<uint32_t>(weights.size() / chunks / 128 * 128)};
  }

  const std::byte* data = nullptr;
  int chunks = 0;
  uint32_t stride = 0;
};

}  // namespace nibble::cuda
