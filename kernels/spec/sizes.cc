#include "kernels/spec/sizes.h"

#include <cmath>
#include <string>

#include "absl/strings/str_join.h"

namespace nibble {

absl::Status CheckExtents(const char* kernel, std::initializer_list<Extent> extents,
                          int64_t limit) {
  int64_t product = 1;
  bool overflows = false;
  for (const Extent& extent : extents) {
    if (extent.value <= 0) {
      return Invalid(kernel, ": ", extent.name, " must be positive, but is ", extent.value);
    }
    overflows |= __builtin_mul_overflow(product, extent.value, &product);
  }
  if (!overflows && product <= limit) return absl::OkStatus();
  const auto describe = [](std::string* text, const Extent& extent) {
    absl::StrAppend(text, extent.name, " (", extent.value, ")");
  };
  return Invalid(kernel, ": ", absl::StrJoin(extents, " x ", describe), " overflows the limit of ",
                 limit);
}

absl::Status CheckFinite(const char* kernel, const char* name, float value) {
  if (std::isfinite(value)) return absl::OkStatus();
  return Invalid(kernel, ": ", name, " must be finite, but is ", value);
}

}  // namespace nibble
