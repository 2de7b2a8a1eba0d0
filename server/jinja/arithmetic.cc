#include "server/jinja/arithmetic.h"

#include <algorithm>
#include <cmath>

#include "server/jinja/format.h"
#include "server/jinja/limits.h"
#include "server/jinja/print.h"

namespace nibble::jinja {
namespace {

// Fails unless both are numbers.
bool AreIntegers(const Value& left, std::string_view symbol, const Value& right) {
  if (!left.is_number() || !right.is_number()) {
    left.ExpectDefined();
    right.ExpectDefined();
    Fail("cannot compute ", left.type_name(), " ", symbol, " ", right.type_name());
  }
  return left.is_integral() && right.is_integral();
}

__extension__ using Wide = __int128;

Value Narrow(Wide number) {
  if (number < INT64_MIN || number > INT64_MAX) Fail("an integer passes 64 bits");
  return Value::Int(static_cast<int64_t>(number));
}

bool IsListOrTuple(const Value& value) { return value.is(Kind::kList) || value.is(Kind::kTuple); }

Value Repeat(const Value& part, int64_t count) {
  if (!part.truthy()) count = 0;
  if (part.is(Kind::kString)) {
    Budget::Charge(std::clamp<int64_t>(count, 0, INT32_MAX));  // At once, to refuse a huge one.
    String text;
    for (; count > 0; --count) text.Append(part.string());
    return Value(std::move(text), part.is_markup());
  }
  // Charged first, so that a huge list is refused before it is made.
  Budget::Charge(std::clamp<int64_t>(count, 0, INT32_MAX) * part.items().size());
  std::vector<Value> items;
  for (; count > 0; --count) items.insert(items.end(), part.begin(), part.end());
  return Value(std::move(items), part.kind());
}

// The quotient is rounded down, so the remainder has the divisor's sign.
std::pair<Value, Value> DivideWithRemainder(const Value& left, std::string_view symbol,
                                            const Value& right) {
  const bool integers = AreIntegers(left, symbol, right);
  if (!right.truthy()) Fail("division by zero");
  if (integers) {
    const Wide divisor = right.integer();
    const Wide remainder = (left.integer() % divisor + divisor) % divisor;
    return {Narrow((left.integer() - remainder) / divisor), Narrow(remainder)};
  }
  const double divisor = right.number();
  double remainder = std::fmod(left.number(), divisor);
  double quotient = std::round((left.number() - remainder) / divisor);
  if (remainder != 0 && (remainder < 0) != (divisor < 0)) {
    remainder += divisor;
    quotient -= 1;
  }
  return {Value::Float(std::copysign(quotient, left.number() / divisor)),
          Value::Float(std::copysign(remainder, divisor))};
}

}  // namespace

Value Add(const Value& left, const Value& right) {
  if (left.is(Kind::kString) && right.is(Kind::kString)) {
    if (!left.is_markup() && !right.is_markup()) return Concatenate(left, right);
    return Value(Concatenate(EscapeHtml(left), EscapeHtml(right)).string(), /*markup=*/true);
  }
  if (IsListOrTuple(left) && left.kind() == right.kind()) {
    std::vector<Value> items = left.items();
    items.insert(items.end(), right.begin(), right.end());
    return Value(std::move(items), left.kind());
  }
  if (AreIntegers(left, "+", right)) return Narrow(Wide{left.integer()} + right.integer());
  return Value::Float(left.number() + right.number());
}

Value Subtract(const Value& left, const Value& right) {
  if (AreIntegers(left, "-", right)) return Narrow(Wide{left.integer()} - right.integer());
  return Value::Float(left.number() - right.number());
}

Value Multiply(const Value& left, const Value& right) {
  const auto repeats = [](const Value& part, const Value& count) {
    return (part.is(Kind::kString) || IsListOrTuple(part)) && count.is_integral();
  };
  if (repeats(left, right)) return Repeat(left, right.integer());
  if (repeats(right, left)) return Repeat(right, left.integer());
  if (AreIntegers(left, "*", right)) return Narrow(Wide{left.integer()} * right.integer());
  return Value::Float(left.number() * right.number());
}

Value Divide(const Value& left, const Value& right) {
  AreIntegers(left, "/", right);
  if (!right.truthy()) Fail("division by zero");
  return Value::Float(left.number() / right.number());
}

Value FloorDivide(const Value& left, const Value& right) {
  return DivideWithRemainder(left, "//", right).first;
}

Value Modulo(const Value& left, const Value& right) {
  if (left.is(Kind::kString)) return Value(FormatWithPercent(left.string(), right));
  return DivideWithRemainder(left, "%", right).second;
}

Value Power(const Value& left, const Value& right) {
  if (AreIntegers(left, "**", right) && right.integer() >= 0) {
    // Past 64 only 0, 1 and -1 fit, and for them only the parity matters.
    const int64_t exponent = std::min(right.integer(), 64 + right.integer() % 2);
    Value power = Value::Int(1);
    for (int64_t done = 0; done < exponent; ++done) power = Multiply(power, left);
    return power;
  }
  const double power = std::pow(left.number(), right.number());
  if (!std::isfinite(power)) Fail("the power is not a finite real number");
  return Value::Float(power);
}

Value Concatenate(const Value& left, const Value& right) {
  String text;
  Print(left, text);
  Print(right, text);
  return Value(std::move(text));
}

}  // namespace nibble::jinja
