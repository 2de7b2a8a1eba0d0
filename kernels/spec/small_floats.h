// The floating-point types of 8 and 4 bits that weights and their scales come in. Narrowing rounds
// to nearest even, and saturates.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "base/float16.h"

namespace nibble {

inline constexpr float kMaxE4M3 = 448, kMaxE2M1 = 6;

NIBBLE_HD constexpr bool IsNanE4M3(uint32_t code) { return (code & 0x7f) == 0x7f; }

NIBBLE_HD float FromE4M3(uint32_t code) {
  if (IsNanE4M3(code)) return NAN;
  // These are the bits of an f16 that is 256 times too small, also where it is subnormal.
  return 256 * ToFloat(F16{static_cast<uint16_t>((code & 0x80) << 8 | (code & 0x7f) << 7)});
}

// The result for NaN is the largest code, so a caller must report NaN in another way.
NIBBLE_HD uint32_t ToE4M3(float value) {
  const float magnitude = fminf(fabsf(value), kMaxE4M3);
  const auto bits = BitCast<uint32_t>(magnitude);
  // In the subnormal case, the sum's last place is worth 2^-9.
  const uint32_t code = magnitude < 0x1p-6f
                            ? BitCast<uint32_t>(magnitude + 0x1p14f) & 15
                            : (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  return (BitCast<uint32_t>(value) >> 24 & 0x80) | code;
}

// The codes of MXFP4 and NVFP4, which are not those of bitsandbytes' FP4.
inline constexpr std::array<float, 16> kE2M1 = {0, 0.5f,  1,  1.5f,  2,  3,  4,  6,
                                                0, -0.5f, -1, -1.5f, -2, -3, -4, -6};

NIBBLE_HD float FromE2M1(uint32_t code) {
  return 0x1p14f * ToFloat(F16{static_cast<uint16_t>((code & 8) << 12 | (code & 7) << 9)});
}

NIBBLE_HD uint32_t ToE2M1(float value) {
  const float x = fabsf(value);
  const int passed =
      (x > 0.25f) + (x >= 0.75f) + (x > 1.25f) + (x >= 1.75f) + (x > 2.5f) + (x >= 3.5f) + (x > 5);
  return (value < 0 ? 8 : 0) | passed;
}

NIBBLE_HD float FromE8M0(uint32_t code) {
  return code == 255 ? NAN : ldexpf(1, static_cast<int>(code) - 127);
}

}  // namespace nibble
