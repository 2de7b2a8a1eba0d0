#pragma once

#include <string>

#include "absl/strings/str_format.h"

namespace nibble {

// Such as "256.63 MiB" or "14.96 GiB".
inline std::string FormatBytes(double bytes) {
  const double mebibytes = bytes / (1 << 20);
  return mebibytes < 1024 ? absl::StrFormat("%.2f MiB", mebibytes)
                          : absl::StrFormat("%.2f GiB", mebibytes / 1024);
}

}  // namespace nibble
