#include "server/parse/json_text.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/status.h"

namespace nibble {
namespace {

// An array's items, or an object's keys and values in turn.
std::vector<std::string_view> Split(std::string_view value) {
  std::vector<std::string_view> parts;
  JsonNesting nesting;
  for (size_t start = 1, at = 0; at < value.size(); ++at) {
    nesting.Push(value[at]);
    const bool separates =
        nesting.depth() == 1 && !nesting.in_string() && (value[at] == ',' || value[at] == ':');
    if (!separates && nesting.depth() > 0) continue;
    const std::string_view part = Trimmed(value.substr(start, at - start));
    if (!part.empty()) parts.push_back(part);
    start = at + 1;
  }
  return parts;
}

}  // namespace

void JsonNesting::Push(char byte) {
  if (in_string_) {
    // No string holds a line break, so a quote that is missing misleads only up to there.
    if (byte == '\n' || (byte == '"' && !escaped_)) in_string_ = false;
    escaped_ = byte == '\\' && !escaped_;
  } else if (byte == '"') {
    in_string_ = true;
  } else if (byte == '{' || byte == '[') {
    ++depth_;
  } else if (byte == '}' || byte == ']') {
    --depth_;
  }
}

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
