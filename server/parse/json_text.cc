#include "server/parse/json_text.h"

#include <charconv>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/status.h"

namespace nibble {
namespace {

// An array's items, or an object's keys and values in turn.
std::vector<std::string_view> Split(std::string_view value) {
  std::vector<std::string_view> parts;
  int depth = 0;
  bool in_string = false;
  for (size_t start = 1, at = 0; at < value.size(); ++at) {
    const char byte = value[at];
    if (byte == '\\') ++at;
    if (byte == '"') in_string = !in_string;
    if (in_string) continue;
    depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
    if (depth > 1 || (depth == 1 && byte != ',' && byte != ':')) continue;
    const std::string_view part = Trimmed(value.substr(start, at - start));
    if (!part.empty()) parts.push_back(part);
    start = at + 1;
  }
  return parts;
}

// The UTF-16 code unit of the \u escape at the start of `text`, or 0 if there is none.
uint32_t EscapedUnit(std::string_view text) {
  uint32_t unit = 0;
  if (text.size() >= 6 && text.starts_with("\\u")) {
    std::from_chars(text.data() + 2, text.data() + 6, unit, 16);
  }
  return unit;
}

}  // namespace

std::string_view Trimmed(std::string_view text) {
  const absl::string_view trimmed = absl::StripAsciiWhitespace(Text(text));
  return {trimmed.data(), trimmed.size()};
}

bool IsJson(std::string_view text) {
  // The library would skip a byte-order mark, and take a NUL for the end.
  return !text.starts_with('\xEF') && text.find('\0') == std::string_view::npos &&
         nlohmann::json::accept(text);
}

bool IsJsonObject(std::string_view text) { return Trimmed(text).starts_with('{') && IsJson(text); }

std::string AsJsonString(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/false,
                                   nlohmann::json::error_handler_t::replace);
}

void AppendJsonEscaped(std::string_view bytes, std::string& json) {
  for (const char byte : bytes) {
    if (byte == '"' || byte == '\\' || static_cast<unsigned char>(byte) < ' ') {
      const std::string quoted = AsJsonString({&byte, 1});
      json.append(quoted, 1, quoted.size() - 2);
    } else {
      json += byte;
    }
  }
}

std::string WithoutLoneSurrogates(std::string_view json) {
  constexpr uint32_t kHalfMask = 0xFC00, kHigh = 0xD800, kLow = 0xDC00;
  std::string mended(json);
  for (size_t at = json.find('\\'); at != json.npos; at = json.find('\\', at + 2)) {
    const uint32_t half = EscapedUnit(json.substr(at)) & kHalfMask;
    if (half == kHigh && (EscapedUnit(json.substr(at + 6)) & kHalfMask) == kLow) {
      at += 6;
    } else if (half == kHigh || half == kLow) {
      mended.replace(at + 2, 4, "fffd");
    }
  }
  return mended;
}

std::vector<std::string_view> JsonItems(std::string_view value) {
  return value.starts_with('[') ? Split(value) : std::vector<std::string_view>();
}

std::string_view JsonMember(std::string_view value, std::string_view key) {
  if (!value.starts_with('{')) return {};
  const std::vector<std::string_view> parts = Split(value);
  std::string_view member;
  for (size_t i = 0; i + 1 < parts.size(); i += 2) {
    if (JsonString(parts[i]) == key) member = parts[i + 1];
  }
  return member == "null" ? std::string_view() : member;
}

std::optional<std::string> JsonString(std::string_view value) {
  if (!value.starts_with('"')) return std::nullopt;
  return nlohmann::json::parse(value).get<std::string>();
}

}  // namespace nibble
