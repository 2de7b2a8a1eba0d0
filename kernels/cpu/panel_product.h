// The product of some tokens with one panel, which linear layers and experts share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/math.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/simd.h"

namespace nibble::cpu {

// This many columns of a panel are dequantized at a time, so that they stay in the L1 cache.
inline constexpr int kBlockColumns = 96;

// Returns the floats from one widened token to the next. The extra cache line keeps the rows of a
// tile out of each other's cache sets.
inline size_t WideStride(int columns) { return RoundUp<size_t>(columns, 16) + 16; }

// Writes a token in the form that products with this matrix take.
inline void WidenToken(const Simd& simd, const PanelMatrix& matrix, const Bf16* x, float* wide) {
  const int columns = matrix.shape().columns;
  if (matrix.has_k_blocks()) {
    static_assert(sizeof(KInput) <= kKBlockColumns * sizeof(float));
    return simd.to_k_inputs(x, columns / kKBlockColumns, reinterpret_cast<KInput*>(wide));
  }
  if (matrix.order().empty()) {
    simd.bf16.widen(x, 1, columns, {wide, 0}, nullptr);
  } else {
    std::ranges::transform(matrix.order(), wide,
                           [x](int32_t column) { return ToFloat(x[column]); });
  }
  wide[columns] = 0;  // This zero meets the padding of a dense row.
}

// sums[t][r] = x[t] . row r of the panel, for tokens from WidenToken. A token's sums have the same
// bits whatever comes with it.
inline void MultiplyPanel(const Simd& simd, const PanelMatrix& matrix, int64_t index,
                          Strided<const float> x, int tokens, Strided<float> sums) {
  const Panel panel = matrix.panel(index);
  const int columns = matrix.padded_columns();
  if (matrix.has_k_blocks()) {
    return simd.multiply_k_blocks({panel.format.bits}, panel.words, columns / kKBlockColumns, x,
                                  tokens, sums);
  }
  if (tokens == 1) return simd.gemv(panel, columns, x.data, sums.data);
  alignas(64) float weights[kBlockColumns * kMaxPanelRows];
  for (int begin = 0; begin < columns; begin += kBlockColumns) {
    const int depth = std::min(kBlockColumns, columns - begin);
    simd.dequantize(panel, begin, begin + depth, weights);
    simd.multiply({x.data + begin, x.stride}, tokens,
                  {weights, static_cast<size_t>(simd.panel_rows)}, depth, sums,
                  /*accumulate=*/begin > 0);
  }
}

}  // namespace nibble::cpu
