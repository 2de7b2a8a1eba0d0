#pragma once

#include <cmath>
#include <cstdint>

#include "base/host_device.h"

namespace nibble {

// The angle of a pair at a position, from -pi to pi. `turns` is its entry of Rotation::Turns().
NIBBLE_HD float RopeAngle(uint64_t turns, int position) {
  const auto fraction = static_cast<int32_t>(turns * static_cast<uint64_t>(position) >> 32);
  return static_cast<float>(fraction) * (3.14159265358979f * 0x1p-31f);
}

// A factor of 1 + beta * ln(1 + floor(position / period)), which sharpens attention in a long
// context.
struct PositionFactor {
  float beta = 0;
  int period = 1;

  NIBBLE_HD float At(int position) const {
    const int periods = position / period;
    return 1 + beta * logf(1 + static_cast<float>(periods));
  }
};

}  // namespace nibble
