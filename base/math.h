#pragma once

#include <cstdint>

#include "base/host_device.h"

namespace nibble {

template <class T>
NIBBLE_HD constexpr T CeilDiv(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
NIBBLE_HD constexpr T RoundUp(T value, T multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// SplitMix64's finalizer: a bijection in which every input bit affects every output bit.
NIBBLE_HD constexpr uint64_t Mix(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// Word `index` of the random stream `key`.
NIBBLE_HD constexpr uint64_t RandomWord(uint64_t key, uint64_t index) {
  return Mix(key + (index + 1) * 0x9e3779b97f4a7c15);
}

}  // namespace nibble
