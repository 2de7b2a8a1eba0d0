#include "server/grammar/schema/decimal.h"

#include <algorithm>
#include <boost/multiprecision/cpp_int.hpp>

namespace nibble::grammar {
namespace {

using Integer = boost::multiprecision::number<boost::multiprecision::cpp_int_backend<>,
                                              boost::multiprecision::et_off>;

int ExponentOf(const Decimal& number) { return number.order() - std::ssize(number.digits()); }

// The number in units of 10^exponent, of which it must be a multiple.
Integer InUnits(const Decimal& number, int exponent) {
  if (number.is_zero()) return 0;
  const Integer units((number.digits() + std::string(ExponentOf(number) - exponent, '0')).c_str());
  return number.is_negative() ? -units : units;
}

Decimal FromUnits(const Integer& units, int exponent) {
  return {abs(units).str(), exponent, units < 0};
}

}  // namespace

Decimal::Decimal(std::string_view digits, int exponent, bool negative) {
  const size_t first = digits.find_first_not_of('0'), last = digits.find_last_not_of('0');
  if (first == digits.npos) return;
  digits_ = digits.substr(first, last + 1 - first);
  exponent_ = exponent + static_cast<int>(digits.size() - last - 1);
  negative_ = negative;
}

Decimal Decimal::Parse(std::string_view text) {
  const size_t end = std::min(text.find_first_of("eE"), text.size());
  int exponent = 0;
  for (const char c : text.substr(end)) {
    if (c >= '0' && c <= '9') exponent = std::min(exponent, 10'000'000) * 10 + (c - '0');
  }
  if (text.find('-', end) != text.npos) exponent = -exponent;
  std::string digits;
  for (size_t i = text.starts_with('-'); i < end; ++i) {
    if (text[i] == '.') {
      exponent -= static_cast<int>(end - i - 1);
    } else {
      digits += text[i];
    }
  }
  return {digits, exponent, text.starts_with('-')};
}

bool Decimal::IsMultipleOf(const Decimal& step) const {
  if (is_zero()) return true;
  if (exponent_ < step.exponent_) return false;
  return step.digits_ == "1" || InUnits(*this, step.exponent_) % InUnits(step, step.exponent_) == 0;
}

Decimal Decimal::NextMultiple(const Decimal& step) const {
  const int exponent = std::min(exponent_, step.exponent_);
  const Integer units = InUnits(*this, exponent), stride = InUnits(step, exponent);
  const Integer remainder = units % stride;
  return FromUnits(units - remainder + (remainder < 0 ? Integer(0) : stride), exponent);
}

Decimal Decimal::LeastCommonMultiple(const Decimal& a, const Decimal& b) {
  if (a.IsMultipleOf(b)) return a;
  const int exponent = std::min(a.exponent_, b.exponent_);
  return FromUnits(lcm(InUnits(a, exponent), InUnits(b, exponent)), exponent);
}

std::string Decimal::ToString() const {
  if (is_zero()) return "0";
  std::string text = std::string(std::max(1 - order(), 0), '0') + digits_;
  if (exponent_ >= 0) {
    text.append(exponent_, '0');
  } else {
    text.insert(text.end() + exponent_, '.');
  }
  return negative_ ? '-' + text : text;
}

std::strong_ordering Decimal::operator<=>(const Decimal& other) const {
  const auto sign = [](const Decimal& number) { return number.negative_ ? -1 : !number.is_zero(); };
  if (sign(*this) != sign(other)) return sign(*this) <=> sign(other);
  const std::strong_ordering magnitudes =
      order() != other.order() ? order() <=> other.order() : digits_ <=> other.digits_;
  return negative_ ? 0 <=> magnitudes : magnitudes;
}

}  // namespace nibble::grammar
