// The arithmetic of --quantize and --random-weights, shared by both devices. Each quantizer takes
// one group of kQuantizeGroup weights, and writes its codes as its format stores them.
//
// Minima and maxima skip NaN, so quantizing could turn a corrupt checkpoint into one that runs and
// is wrong. So each quantizer makes its scale NaN or infinite if any weight is not finite.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "base/float16.h"
#include "base/math.h"
#include "kernels/spec/small_floats.h"

namespace nibble {

inline constexpr int kQuantizeGroup = 64;

NIBBLE_HD constexpr float Nf4Value(int code) {
  constexpr float kValues[16] = {-1.0f,        -0.69619280f, -0.52507305f, -0.39491749f,
                                 -0.28444138f, -0.18477343f, -0.09105004f, 0.0f,
                                 0.07958030f,  0.16093020f,  0.24611230f,  0.33791524f,
                                 0.44070983f,  0.56261700f,  0.72295684f,  1.0f};
  return kValues[code];
}

// Nearly Gaussian: the sum of four uniform numbers.
NIBBLE_HD Bf16 RandomWeight(uint64_t seed, float deviation, int64_t index) {
  const uint64_t word = RandomWord(Mix(seed), index);
  const auto sum = static_cast<int>((word & 0xffff) + (word >> 16 & 0xffff) +
                                    (word >> 32 & 0xffff) + (word >> 48));
  return ToBf16(static_cast<float>(sum - 131070) * (deviation / 37837.0f));
}

// Returns the absmax.
NIBBLE_HD float QuantizeNf4(const float* weights, std::byte* codes) {
  float absmax = 0, zero_or_nan = 0;
  for (int i = 0; i < kQuantizeGroup; ++i) {
    absmax = fmaxf(absmax, fabsf(weights[i]));
    zero_or_nan += weights[i] * 0;
  }
  absmax += zero_or_nan;
  const float inverse = absmax > 0 ? 1 / absmax : 0;
  // A code counts the midpoints below its weight. With the weights innermost, a CPU takes several
  // at a time.
  int nearest[kQuantizeGroup] = {};
  for (int code = 0; code < 15; ++code) {
    const float midpoint = (Nf4Value(code) + Nf4Value(code + 1)) / 2;
    for (int i = 0; i < kQuantizeGroup; ++i) nearest[i] += weights[i] * inverse > midpoint;
  }
  for (int i = 0; i < kQuantizeGroup; i += 2) {
    codes[i / 2] = static_cast<std::byte>(nearest[i] << 4 | nearest[i + 1]);
  }
  return absmax;
}

struct AffineGroup {
  Bf16 scale, bias;
};

// Codes are chosen against the scale and bias as rounded, so that the rounding costs nothing.
NIBBLE_HD AffineGroup QuantizeAffine4(const float* weights, std::byte* codes) {
  float low = weights[0], high = weights[0], zero_or_nan = weights[0] * 0;
  for (int i = 1; i < kQuantizeGroup; ++i) {
    low = fminf(low, weights[i]);
    high = fmaxf(high, weights[i]);
    zero_or_nan += weights[i] * 0;
  }
  const AffineGroup group{ToBf16((high - low) / 15 + zero_or_nan), ToBf16(low)};
  const float scale = ToFloat(group.scale), inverse = scale > 0 ? 1 / scale : 0;
  const auto nearest = [&](float weight) {
    // NOLINTNEXTLINE(bugprone-incorrect-roundings): never negative, and lround is a slow call.
    return static_cast<int>(fminf(fmaxf((weight - ToFloat(group.bias)) * inverse, 0), 15) + 0.5f);
  };
  for (int i = 0; i < kQuantizeGroup; i += 2) {
    codes[i / 2] = static_cast<std::byte>(nearest(weights[i]) | nearest(weights[i + 1]) << 4);
  }
  return group;
}

// FP8 and NVFP4 have a factor for each row, which follows from the row's largest magnitude. That is
// found by comparing these bits, among which NaN is the largest.
NIBBLE_HD uint32_t MagnitudeBits(float weight) { return BitCast<uint32_t>(weight) & 0x7fffffff; }

NIBBLE_HD float RowFactor(uint32_t largest_bits, bool nvfp4) {
  return BitCast<float>(largest_bits) / (nvfp4 ? kMaxE4M3 * kMaxE2M1 : kMaxE4M3);
}

NIBBLE_HD void QuantizeFp8(const float* weights, float factor, std::byte* codes) {
  for (int i = 0; i < kQuantizeGroup; ++i) {
    codes[i] = static_cast<std::byte>(factor > 0 ? ToE4M3(weights[i] / factor) : 0);
  }
}

// Writes four scales too, one for each 16 weights.
NIBBLE_HD void QuantizeNvfp4(const float* weights, float factor, std::byte* codes,
                             std::byte* scales) {
  for (int first = 0; first < kQuantizeGroup; first += 16) {
    float absmax = 0;
    for (int i = first; i < first + 16; ++i) absmax = fmaxf(absmax, fabsf(weights[i]));
    const uint32_t scale = factor > 0 ? ToE4M3(absmax / (kMaxE2M1 * factor)) : 0;
    scales[first / 16] = static_cast<std::byte>(scale);
    const float step = FromE4M3(scale) * factor, inverse = step > 0 ? 1 / step : 0;
    for (int i = first; i < first + 16; i += 2) {
      codes[i / 2] = static_cast<std::byte>(ToE2M1(weights[i] * inverse) |
                                            ToE2M1(weights[i + 1] * inverse) << 4);
    }
  }
}

}  // namespace nibble
