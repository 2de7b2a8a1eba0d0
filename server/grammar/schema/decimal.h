#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>

namespace nibble::grammar {

// An exact decimal number. Arithmetic takes time in proportion to the distance between exponents,
// so callers keep to numbers near the range of a double.
class Decimal {
 public:
  Decimal() = default;
  // The number `digits` * 10^exponent.
  Decimal(std::string_view digits, int exponent, bool negative = false);
  // `text` must be a JSON number.
  static Decimal Parse(std::string_view text);

  bool is_zero() const { return digits_.empty(); }
  bool is_negative() const { return negative_; }
  bool is_integer() const { return exponent_ >= 0; }
  // The significant digits, without leading or trailing zeros.
  const std::string& digits() const { return digits_; }
  // The magnitude is 0.digits * 10^order.
  int order() const { return std::ssize(digits_) + exponent_; }

  Decimal operator-() const { return {digits_, exponent_, !negative_}; }
  Decimal TimesPowerOfTen(int power) const { return {digits_, exponent_ + power, negative_}; }

  // In these three, `step` and the operands of the last are positive.
  bool IsMultipleOf(const Decimal& step) const;
  // The least multiple of `step` that is above this number.
  Decimal NextMultiple(const Decimal& step) const;
  static Decimal LeastCommonMultiple(const Decimal& a, const Decimal& b);

  // The spelling without an exponent.
  std::string ToString() const;

  bool operator==(const Decimal&) const = default;
  std::strong_ordering operator<=>(const Decimal& other) const;

 private:
  std::string digits_;
  int exponent_ = 0;
  bool negative_ = false;
};

}  // namespace nibble::grammar
