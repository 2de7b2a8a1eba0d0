// What may follow `is`, which Jinja calls tests. The comparison operators are among them.

#include "server/jinja/access.h"
#include "server/jinja/arithmetic.h"
#include "server/jinja/builtins.h"
#include "server/jinja/characters.h"
#include "server/jinja/compare.h"
#include "server/jinja/print.h"

namespace nibble::jinja {
namespace {

template <bool (*kHolds)(const Value&)>
Value Unary(const Value& value, const Arguments& arguments) {
  arguments.ExpectNone();
  return Value::Bool(kHolds(value));
}

template <bool (*kHolds)(const Value&, const Value&)>
Value Binary(const Value& value, const Arguments& arguments) {
  return Value::Bool(kHolds(value, *arguments.Bind({"other"}, 1)[0]));
}

template <Kind... kKinds>
bool IsOneOf(const Value& value) {
  return (value.is(kKinds) || ...);
}

template <bool kTruth>
bool IsBool(const Value& value) {
  return value.IsSameAs(Value::Bool(kTruth));
}

template <int kRemainder>
bool HasParity(const Value& value) {
  return Equal(Modulo(value, Value::Int(2)), Value::Int(kRemainder));
}

bool IsDefined(const Value& value) { return !value.is(Kind::kUndefined); }
bool IsLowerText(const Value& value) { return IsLower(ToString(value).view()); }
bool IsUpperText(const Value& value) { return IsUpper(ToString(value).view()); }

bool IsCallable(const Value& value) {
  return value.is(Kind::kUndefined) || (value.is(Kind::kObject) && value.object().callable());
}

bool IsSequence(const Value& value) {
  return IsIterable(value) && !IsOneOf<Kind::kView, Kind::kGenerator>(value);
}

bool Differs(const Value& left, const Value& right) { return !Equal(left, right); }
bool Less(const Value& left, const Value& right) { return Compare(left, right) < 0; }
bool AtMost(const Value& left, const Value& right) { return Compare(left, right) <= 0; }
bool Greater(const Value& left, const Value& right) { return Compare(left, right) > 0; }
bool AtLeast(const Value& left, const Value& right) { return Compare(left, right) >= 0; }
bool IsIn(const Value& item, const Value& container) { return Contains(container, item); }
bool IsNotIn(const Value& item, const Value& container) { return !Contains(container, item); }
bool IsSame(const Value& left, const Value& right) { return left.IsSameAs(right); }

bool IsDivisible(const Value& value, const Value& divisor) {
  return Equal(Modulo(value, divisor), Value::Int(0));
}

constexpr NamedBuiltin kTests[] = {
    {"!=", Binary<Differs>},
    {"<", Binary<Less>},
    {"<=", Binary<AtMost>},
    {"==", Binary<Equal>},
    {">", Binary<Greater>},
    {">=", Binary<AtLeast>},
    {"boolean", Unary<IsOneOf<Kind::kBool>>},
    {"callable", Unary<IsCallable>},
    {"defined", Unary<IsDefined>},
    {"divisibleby", Binary<IsDivisible>},
    {"eq", Binary<Equal>},
    {"equalto", Binary<Equal>},
    {"even", Unary<HasParity<0>>},
    {"false", Unary<IsBool<false>>},
    {"float", Unary<IsOneOf<Kind::kFloat>>},
    {"ge", Binary<AtLeast>},
    {"greaterthan", Binary<Greater>},
    {"gt", Binary<Greater>},
    {"in", Binary<IsIn>},
    {"integer", Unary<IsOneOf<Kind::kInt, Kind::kLongInt>>},
    {"iterable", Unary<IsIterable>},
    {"le", Binary<AtMost>},
    {"lessthan", Binary<Less>},
    {"lower", Unary<IsLowerText>},
    {"lt", Binary<Less>},
    {"mapping", Unary<IsOneOf<Kind::kDict>>},
    {"ne", Binary<Differs>},
    {"none", Unary<IsOneOf<Kind::kNone>>},
    {"not in", Binary<IsNotIn>},
    {"number", Unary<IsOneOf<Kind::kBool, Kind::kInt, Kind::kLongInt, Kind::kFloat>>},
    {"odd", Unary<HasParity<1>>},
    {"sameas", Binary<IsSame>},
    {"sequence", Unary<IsSequence>},
    {"string", Unary<IsOneOf<Kind::kString>>},
    {"true", Unary<IsBool<true>>},
    {"undefined", Unary<IsOneOf<Kind::kUndefined>>},
    {"upper", Unary<IsUpperText>},
};

}  // namespace

Builtin FindTest(std::string_view name) { return FindBuiltin(kTests, name); }

}  // namespace nibble::jinja
