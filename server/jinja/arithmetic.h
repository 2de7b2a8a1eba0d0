// Python's binary operators, on numbers, strings and lists. An integer that passes 64 bits fails.
#pragma once

#include "server/jinja/value.h"

namespace nibble::jinja {

Value Add(const Value& left, const Value& right);
Value Subtract(const Value& left, const Value& right);
Value Multiply(const Value& left, const Value& right);
Value Divide(const Value& left, const Value& right);
Value FloorDivide(const Value& left, const Value& right);
Value Modulo(const Value& left, const Value& right);
Value Power(const Value& left, const Value& right);
Value Concatenate(const Value& left, const Value& right);  // Jinja's ~.

}  // namespace nibble::jinja
