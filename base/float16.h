// The two 16-bit floating-point types. Widening is exact; narrowing rounds to nearest even.
#pragma once

#include <cstdint>
#include <cstring>

#include "base/host_device.h"

namespace nibble {

struct Bf16 {
  uint16_t bits;
  friend bool operator==(Bf16, Bf16) = default;
};

struct F16 {
  uint16_t bits;
  friend bool operator==(F16, F16) = default;
};

template <class To, class From>
NIBBLE_HD To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

NIBBLE_HD float ToFloat(Bf16 value) { return BitCast<float>(uint32_t{value.bits} << 16); }

NIBBLE_HD Bf16 ToBf16(float value) {
  const auto bits = BitCast<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return {static_cast<uint16_t>(bits >> 16 | 0x40)};  // NaN
  return {static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

NIBBLE_HD float ToFloat(F16 value) {
  const uint32_t sign = (value.bits & 0x8000u) << 16;
  const uint32_t magnitude = (value.bits & 0x7fffu) << 13;
  if (magnitude >= 0x7c00u << 13) return BitCast<float>(sign | 0x7f800000 | magnitude);
  // The product moves the exponent's bias from 15 to 127, and normalizes subnormals.
  return BitCast<float>(sign | BitCast<uint32_t>(BitCast<float>(magnitude) * 0x1p112f));
}

NIBBLE_HD F16 ToF16(float value) {
  const auto bits = BitCast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  uint32_t half;
  if (magnitude > 0x7f800000) {
    half = 0x7e00;
  } else if (magnitude >= 0x477ff000) {  // 65,520 and above round to infinity
    half = 0x7c00;
  } else if (magnitude < 0x38800000) {  // Subnormal: the sum's last place is worth 2^-24.
    half = BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - 0x3f000000;
  } else {
    half = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
  return {static_cast<uint16_t>((bits >> 16 & 0x8000) | half)};
}

}  // namespace nibble
