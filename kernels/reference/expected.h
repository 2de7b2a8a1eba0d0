// The references are scalar fp64, written from the definitions, and work on host memory. Each
// result comes with how far a device may be from it, derived from the inputs of that element.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

namespace nibble::reference {

// The largest relative error of one rounding.
inline constexpr double kBf16Rounding = 0x1p-8, kF32Rounding = 0x1p-24;
// What a few fp32 operations and a fast exponential, sine or reciprocal root may be off by.
inline constexpr double kFastMath = 1e-5;

struct Expected {
  double value = 0, tolerance = 0;
};
using Values = std::vector<Expected>;

// A device may also flush subnormal results to zero.
inline Expected RoundedToBf16(Expected exact) {
  const double rounding = kBf16Rounding * (std::fabs(exact.value) + exact.tolerance);
  return {exact.value, exact.tolerance + rounding + 0x1p-126};
}

// A sum that a device takes in fp32, in any order, of terms that it knows only within an error.
//
// The errors of a long sum cancel. Allowing for all of them at once would hide a dropped term, so
// the tolerance is four times their root sum of squares where that is less. That is about ten
// standard deviations, provided the signs of the errors are independent, as with random inputs.
class Sum {
 public:
  void Add(double term, double error) {
    value_ += term;
    magnitude_ += std::fabs(term);
    errors_ += error;
    squared_errors_ += error * error;
  }

  Expected Total(double terms) const {
    const double summation = 2 * kF32Rounding * (std::sqrt(terms) + 16) * magnitude_;
    return {value_, std::min(errors_, 4 * std::sqrt(squared_errors_)) + summation};
  }

 private:
  double value_ = 0, magnitude_ = 0, errors_ = 0, squared_errors_ = 0;
};

}  // namespace nibble::reference
