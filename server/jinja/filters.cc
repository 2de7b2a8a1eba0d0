// The filters that take one string or number.

#include <charconv>
#include <cmath>

#include "server/jinja/access.h"
#include "server/jinja/arithmetic.h"
#include "server/jinja/builtins.h"
#include "server/jinja/characters.h"
#include "server/jinja/format.h"
#include "server/jinja/limits.h"
#include "server/jinja/print.h"
#include "server/jinja/string_methods.h"

namespace nibble::jinja {
namespace {

Value Default(const Value& value, const Arguments& arguments) {
  const auto [fallback, if_false] = arguments.Bind({"default_value", "boolean"});
  if (IsTrue(if_false) ? value.truthy() : !value.is(Kind::kUndefined)) return value;
  return fallback ? *fallback : Value("");
}

template <String (*kChange)(const String&)>
Value Recased(const Value& value) {
  return Value(kChange(ToString(value).string()), value.is_markup());
}

Value Safe(const Value& value) { return Value(ToString(value).string(), /*markup=*/true); }

Value Trim(const Value& value, const Arguments& arguments) {
  return Strip(ToString(value), arguments);
}

Value ReplaceFilter(const Value& value, const Arguments& arguments) {
  const auto [old, replacement, count] = arguments.Bind({"old", "new", "count"}, 2);
  return Value(Replace(ToString(value).string(), ToString(*old).view(),
                       ToString(*replacement).string(), IsGiven(count) ? count->integer() : -1));
}

Value Format(const Value& pattern, const Arguments& arguments) {
  if (arguments.keywords.size() > 0) Fail("'format' with named values is not supported");
  return Value(
      FormatWithPercent(ToString(pattern).string(), Value(arguments.positional, Kind::kTuple)));
}

// A string, or a number of spaces.
String Indentation(const Value& width) {
  return (width.is(Kind::kString) ? width : Multiply(Value(" "), width)).string();
}

Value Indent(const Value& value, const Arguments& arguments) {
  const auto [width, first, blank] = arguments.Bind({"width", "first", "blank"});
  const String indentation = Indentation(width ? *width : Value::Int(4));
  String text;
  text.Append(value.string());
  text.Append("\n");
  const std::vector<Value> lines = SplitLines(text, /*keep_ends=*/false);
  String out;
  for (const Value& line : lines) {
    const bool is_first = &line == lines.data();
    if (!is_first) out.Append("\n");
    if (is_first ? IsTrue(first) : line.truthy() || IsTrue(blank)) out.Append(indentation);
    out.Append(line.string());
  }
  return Value(std::move(out), value.is_markup());
}

Value Json(const Value& value, const Arguments& arguments) {
  const auto [ensure_ascii, indent, separators, sort_keys] =
      arguments.Bind({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{.ensure_ascii = IsTrue(ensure_ascii), .sort_keys = IsTrue(sort_keys)};
  if (IsGiven(indent)) {
    style.indent = Indentation(*indent);
    style.after_item = String(",");
  }
  if (IsGiven(separators)) {
    const Value both = Iterate(*separators);
    if (both.items().size() != 2) Fail("'separators' must be a pair");
    style.after_item = both.items()[0].string();
    style.after_key = both.items()[1].string();
  }
  return Value(ToJson(value, style));
}

template <class Number>
std::optional<Number> ParseNumber(std::string_view text) {
  Budget::ChargeScan(text.size());
  text = WithoutLeadingSpace(WithoutTrailingSpace(text));
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  Number number;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return number;
}

std::optional<double> AsFloat(const Value& value) {
  value.ExpectDefined();
  if (value.is_number()) return value.number();
  if (value.is(Kind::kLongInt)) return ParseNumber<double>(value.digits());
  return value.is(Kind::kString) ? ParseNumber<double>(value.view()) : std::nullopt;
}

Value Float(const Value& value, const Arguments& arguments) {
  const auto [fallback] = arguments.Bind({"default"});
  if (const std::optional<double> number = AsFloat(value)) return Value::Float(*number);
  return fallback ? *fallback : Value::Float(0);
}

Value Int(const Value& value, const Arguments& arguments) {
  const auto [fallback] = arguments.Bind({"default"});
  if (value.is_integral() || value.is(Kind::kLongInt)) return Truncate(value);
  if (value.is(Kind::kString)) {
    if (const auto number = ParseNumber<int64_t>(value.view())) return Value::Int(*number);
  }
  const std::optional<double> number = AsFloat(value);
  if (number && std::isfinite(*number)) return Truncate(Value::Float(*number));
  return fallback ? *fallback : Value::Int(0);
}

Value Absolute(const Value& value) {
  return Multiply(value, Value::Int(std::signbit(value.number()) ? -1 : 1));
}

constexpr NamedBuiltin kFilters[] = {
    {"abs", WithoutArguments<Absolute>},
    {"capitalize", WithoutArguments<Recased<Capitalize>>},
    {"d", Default},
    {"default", Default},
    {"e", WithoutArguments<EscapeHtml>},
    {"escape", WithoutArguments<EscapeHtml>},
    {"float", Float},
    {"format", Format},
    {"indent", Indent},
    {"int", Int},
    {"lower", WithoutArguments<Recased<Lower>>},
    {"replace", ReplaceFilter},
    {"safe", WithoutArguments<Safe>},
    {"string", WithoutArguments<ToString>},
    {"title", WithoutArguments<Recased<TitleAsFilter>>},
    {"tojson", Json},
    {"trim", Trim},
    {"upper", WithoutArguments<Recased<Upper>>},
};

}  // namespace

Builtin FindFilter(std::string_view name) {
  const Builtin filter = FindBuiltin(kFilters, name);
  return filter ? filter : FindCollectionFilter(name);
}

Value Truncate(const Value& number) {
  if (number.is(Kind::kLongInt)) return number;
  if (number.is_integral()) return Value::Int(number.integer());
  if (!(std::fabs(number.number()) < 0x1p63)) Fail("an integer passes 64 bits");
  return Value::Int(static_cast<int64_t>(number.number()));
}

}  // namespace nibble::jinja
