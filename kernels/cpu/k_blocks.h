// How the CPU keeps GGUF's K-quants, which it multiplies in integers.
//
// In a block of 256 columns, a weight is d * scale * code - m * min, where d and m are floats of
// the block, and scale and min small integers of each group. The block's activations become 16-bit
// integers under one power of two. So the sum of scale * code * activation is exact in 32 bits, and
// an instruction takes twice as many terms as it would in fp32.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/spec/stored.h"

namespace nibble::cpu {

inline constexpr int kKBlockColumns = 256;

// The words of one row's block, in this order:
//
//     codes    for each run of 32 columns, the words of a low and then of a high bit plane
//     scales   a signed byte for each group
//     mins     likewise, if there are any
//     floats   d and m, in f16
//
// A panel has [block][word][panel_rows] of them.
struct KBlock {
  int bits;  // From 2 to 6, which alone tells the five types apart.

  constexpr bool has_mins() const { return bits % 3 != 0; }
  // A type without mins counts its codes from the middle of their range.
  constexpr int middle() const { return has_mins() ? 0 : 1 << (bits - 1); }
  constexpr int groups() const { return bits == 4 || bits == 5 ? 8 : 16; }
  constexpr int low_bits() const { return bits >= 4 ? 4 : 2; }
  constexpr int high_bits() const { return bits - low_bits(); }
  constexpr int scales_at() const { return 8 * bits; }
  constexpr int mins_at() const { return scales_at() + groups() / 4; }
  constexpr int floats_at() const { return mins_at() + (has_mins() ? groups() / 4 : 0); }
  constexpr int words() const { return floats_at() + 1; }

  // A plane has the codes of columns 2 * pair and 2 * pair + 1 at the same place in the two halves
  // of a word.
  struct Place {
    int word, shift;
  };
  constexpr Place PlaceOf(int pair, bool high) const {
    const int width = high ? high_bits() : low_bits(), bit = pair % 16 * width;
    return {pair / 16 * bits + (high ? low_bits() : 0) + bit / 16, bit % 16};
  }
};

// One token's activations for a block. Each is values[i] * step.
struct KInput {
  // The magnitudes add up to at most this, and scale * code is at most 2^12, so no sum overflows.
  // The step is then at most a thousandth of the mean magnitude, or 2^-14 of the largest.
  static constexpr int kMaxSum = (1 << 19) - kKBlockColumns;

  int16_t values[kKBlockColumns];
  float sums_of_16[16], sums_of_32[8];  // These are of the activations, for the mins.
  float step;
};

// Whether the CPU keeps this matrix in KBlocks. Permuted columns would mix its blocks.
bool HasKBlocks(const MatrixSource& source);

// Both take one lane of a panel, whose words are `stride` apart.
void WriteKBlocks(const StoredMatrix& stored, int64_t row, uint32_t* words, size_t stride);
float KBlockWeight(KBlock layout, const uint32_t* words, size_t stride, int column);

}  // namespace nibble::cpu
