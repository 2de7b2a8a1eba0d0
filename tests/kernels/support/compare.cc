#include "tests/kernels/support/compare.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"

namespace nibble::test {

testing::AssertionResult Matches(std::span<const float> got, const reference::Values& wanted,
                                 size_t columns) {
  if (got.size() != wanted.size()) {
    return testing::AssertionFailure() << "got " << got.size() << " values, not " << wanted.size();
  }
  size_t misses = 0, last = 0;
  std::string shown;
  for (size_t i = 0; i < got.size(); ++i) {
    const auto [value, tolerance] = wanted[i];
    if (got[i] == value || std::fabs(got[i] - value) <= tolerance) continue;
    last = i;
    if (++misses > 5) continue;
    absl::StrAppend(&shown, "\n  [", i / columns, "][", i % columns, "]: got ", got[i], ", wanted ",
                    value, " +- ", tolerance);
  }
  if (misses == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << misses << " of " << got.size() << " are off, the last at ["
                                     << last / columns << "][" << last % columns << "]" << shown;
}

testing::AssertionResult Matches(std::span<const Bf16> got, const reference::Values& wanted,
                                 size_t columns) {
  std::vector<float> wide(got.size());
  for (size_t i = 0; i < got.size(); ++i) wide[i] = ToFloat(got[i]);
  return Matches(wide, wanted, columns);
}

testing::AssertionResult SameBits(std::span<const Bf16> got, std::span<const Bf16> wanted,
                                  size_t columns) {
  if (std::ranges::equal(got, wanted)) return testing::AssertionSuccess();
  reference::Values exact;
  for (const Bf16 value : wanted) exact.push_back({ToFloat(value)});
  const testing::AssertionResult values = Matches(got, exact, columns);
  return values ? testing::AssertionFailure() << "the signs of zeros differ" : values;
}

}  // namespace nibble::test
