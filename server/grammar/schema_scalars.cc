#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <utility>

#include "server/grammar/schema_parts.h"

namespace nibble::schema {
namespace {

constexpr long double kLargestInteger = std::numeric_limits<int64_t>::max();
// XGrammar writes a bounded number with up to six decimals, and a double holds 15 digits.
constexpr long double kNumberSteps = 1e6, kLargestDecimal = 1e9, kLargestNumber = 1e15;

// Unlike those of XGrammar, these match only dates that exist.
const std::map<std::string, std::string>& FormatPatterns() {
  static const auto* const patterns = [] {
    const std::string date =
        "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|"
        "(0[13578]|1[02])-31)";
    const std::string leap_day =
        "([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29";
    const std::string any_date = absl::StrCat("(", date, "|", leap_day, ")");
    const std::string clock = "([01][0-9]|2[0-3]):[0-5][0-9]";
    const std::string zone = absl::StrCat("(Z|[-+]", clock, ")");
    // With an optional group, XGrammar lets the fraction's digits through without their point.
    const std::string time = absl::StrCat(clock, ":[0-5][0-9](", zone, "|[.][0-9]{1,6}", zone, ")");
    return new std::map<std::string, std::string>{
        {"date", any_date},
        {"time", time},
        {"date-time", absl::StrCat(any_date, "T", time)},
        {"uuid", "[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}"}};
  }();
  return *patterns;
}

// The first and last value that can be written within the bounds of a node.
struct Range {
  long double first = -INFINITY, last = INFINITY;
};

absl::StatusOr<Range> ReadRange(const Node& node, bool decimals) {
  Range range;
  for (const std::string key : {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"}) {
    if (!node.Has(key.c_str())) continue;
    if (!node[key].json.is_number()) return node[key].Error("must be a number");
    // Mirrored, so that every bound is a lower one.
    const bool lower = key.ends_with("inimum"), exclusive = key.starts_with("exclusive");
    const auto bound = node[key].json.get<long double>() * (lower ? 1 : -1);
    const long double steps = decimals && std::abs(bound) < kLargestDecimal ? kNumberSteps : 1;
    // A validator compares the double that a decimal text rounds to.
    const auto value = [&](long double count) -> long double {
      return steps == 1 ? count : static_cast<double>(count) / static_cast<double>(steps);
    };
    long double count = std::round(bound * steps);
    if (value(count) < bound || (exclusive && value(count) == bound)) ++count;
    if (lower) range.first = std::max(range.first, value(count));
    if (!lower) range.last = std::min(range.last, -value(count));
  }
  return range;
}

template <class T>
absl::StatusOr<Json> PlainRange(const Node& node, const char* type, long double largest) {
  ASSIGN_OR_RETURN(const Range range, ReadRange(node, std::is_floating_point_v<T>));
  const long double first = std::max(range.first, -largest), last = std::min(range.last, largest);
  if (first > last) {
    return node.Error("has a minimum and a maximum that leave no ", type, " to write");
  }
  Json plain = {{"type", type}};
  // Adding zero turns -0 into 0.
  if (std::isfinite(range.first)) plain["minimum"] = static_cast<T>(first + 0);
  if (std::isfinite(range.last)) plain["maximum"] = static_cast<T>(last + 0);
  return plain;
}

bool HasType(const Json& value, const std::string& type) {
  if (type != "integer") return type == value.type_name();
  return value.is_number() && std::trunc(value.get<double>()) == value.get<double>();
}

// Beyond 64 bits, the parser has rounded an integer.
bool IsExact(const Json& value) {
  if (value.is_structured()) return std::all_of(value.begin(), value.end(), IsExact);
  return !value.is_number() || std::abs(value.get<long double>()) <= kLargestInteger;
}

}  // namespace

absl::Status CopyCounts(const Node& node, const char* least, const char* most, Json& plain) {
  constexpr int kLargest = std::numeric_limits<int32_t>::max();
  for (const char* key : {least, most}) {
    if (!node.Has(key)) continue;
    const Json& count = node[key].json;
    if (!HasType(count, "integer") || count.get<double>() < 0) {
      return node[key].Error("must be an integer that is not negative");
    }
    // No answer is that long.
    if (count.get<double>() < kLargest) {
      plain[key] = count.get<int>();
    } else if (key == least) {
      return node[key].Error("must be less than ", kLargest);
    }
  }
  if (plain.value(least, 0) <= plain.value(most, kLargest)) return absl::OkStatus();
  return node.Error("has a ", least, " above its ", most);
}

absl::StatusOr<Json> PlainString(const Node& node) {
  Json plain = {{"type", "string"}};
  RETURN_IF_ERROR(CopyCounts(node, "minLength", "maxLength", plain));
  if (!node.Has("format")) return plain;
  const Json& format = node["format"].json;
  const auto found = FormatPatterns().find(format.is_string() ? format.get<std::string>() : "");
  if (found == FormatPatterns().end()) {
    return node.Error("has the format ", Printable(format.dump()),
                      ", which is not supported; date, time, date-time and uuid are");
  }
  if (plain.size() > 1) {
    return node.Error("has format beside minLength or maxLength, which is not supported");
  }
  plain["pattern"] = found->second;
  return plain;
}

absl::StatusOr<Json> PlainInteger(const Node& node) {
  return PlainRange<int64_t>(node, "integer", kLargestInteger);
}

absl::StatusOr<Json> PlainNumber(const Node& node) {
  return PlainRange<double>(node, "number", kLargestNumber);
}

absl::StatusOr<Json> PlainEnum(const Node& node, const std::vector<std::string>& types) {
  const Node listed = node[node.Has("enum") ? "enum" : "const"];
  if (node.Has("enum") && !listed.json.is_array()) return listed.Error("must be an array");
  if (!IsExact(listed.json)) return listed.Error("holds a number beyond 64-bit integers");
  Json values = Json::array();
  for (const Json& value : node.Has("enum") ? listed.json : Json::array({listed.json})) {
    const auto fits = [&](const std::string& type) { return HasType(value, type); };
    if (!types.empty() && std::ranges::none_of(types, fits)) continue;
    if (!node.Has("const") || value == node.json["const"]) values.push_back(value);
  }
  if (values.empty()) return listed.Error("has no value that the rest of its schema allows");
  return Json{{"enum", std::move(values)}};
}

}  // namespace nibble::schema
