// The inner loops of a resize, in SIMD. Weights and sums are in fixed point, and each pass rounds
// to bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace nibble {

inline constexpr int kFilterFractionBits = 22;

// The source pixels that make one pixel along an axis.
struct Taps {
  size_t first = 0;
  std::vector<int32_t> weights;
};

// Makes one RGB pixel for each of `all`. It reads and writes four bytes a pixel, so both rows need
// one more byte at their end.
void FilterAcross(const uint8_t* source, std::span<const Taps> all, uint8_t* target);

// Makes a row from those of `rows`, which has one for each weight.
void FilterDown(std::span<const uint8_t* const> rows, std::span<const int32_t> weights,
                std::span<uint8_t> target);

}  // namespace nibble
