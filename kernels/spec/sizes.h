// Checked arithmetic for Validate().
#pragma once

#include <cstdint>
#include <initializer_list>

#include "base/status.h"

namespace nibble {

// This many elements are more than any memory holds, yet their size in bits cannot overflow.
inline constexpr int64_t kMaxElements = int64_t{1} << 48;

struct Extent {
  const char* name;
  int64_t value;
};

// Refuses an extent that is not positive, and a product of them all above `limit`.
absl::Status CheckExtents(const char* kernel, std::initializer_list<Extent> extents,
                          int64_t limit = kMaxElements);

// Refuses a factor that is infinite or NaN.
absl::Status CheckFinite(const char* kernel, const char* name, float value);

}  // namespace nibble
