#include "server/parse/parameter_writer.h"

#include <algorithm>
#include <optional>

#include "server/parse/json_text.h"
#include "server/parse/value_reader.h"

namespace nibble {
namespace {

unsigned TypeOf(std::string_view json) {
  if (json[0] == '"') return kJsonString;
  if (json[0] == '{') return kJsonObject;
  if (json[0] == '[') return kJsonArray;
  if (json[0] == 'n') return kJsonNull;
  if (json[0] == 't' || json[0] == 'f') return kJsonBoolean;
  return json.find_first_of(".eE") == json.npos ? kJsonInteger : kJsonFraction;
}

// Returns nothing if the text has several readings.
std::optional<std::string> TypedValue(std::string_view text, const ValueTypes& allowed,
                                      const ChatDialect& dialect) {
  if (allowed.ListsString(text)) return AsJsonString(text);
  unsigned types = allowed.json;
  std::string json(FromPython(Trimmed(text)));
  const bool may_be_string = (types & kJsonString) != 0;
  // Where no string is allowed, the nearest type is a better reading than a string.
  if (!may_be_string)
    types |= kJsonNull | ((types & kJsonNumber) != 0 ? unsigned{kJsonNumber} : 0u);
  if ((json[0] == '{' || json[0] == '[') && (TypeOf(json) & types) != 0) {
    std::string mended;
    ValueReader reader(ValueReader::Notation::kJson, dialect, nullptr, mended);
    if (reader.ReadAll(json) && !may_be_string) json = mended;
    if (reader.has_conflicting_keys()) return std::nullopt;
  }
  return IsJson(json) && (TypeOf(json) & types & ~kJsonString) != 0 ? json : AsJsonString(text);
}

// Whether a value that starts with `text` will be a string, whatever follows.
bool MustBeString(std::string_view text, unsigned types) {
  if ((types & ~kJsonString) == 0) return true;
  const std::string_view start = Trimmed(text);
  const auto begins = [&](std::string_view word) { return word.starts_with(start); };
  constexpr std::string_view kLiterals[] = {"true", "false", "null", "True", "False", "None"};
  if (std::ranges::any_of(kLiterals, begins)) return false;
  if (start[0] == '{' || start[0] == '[') return (types & TypeOf(start)) == 0;
  return start.find_first_not_of("0123456789+-.eE") != start.npos;
}

}  // namespace

bool ParameterWriter::IsNewKey(std::string_view key) const {
  return call_.tool().Owns(key) && key != key_ && !given_.contains(key);
}

void ParameterWriter::Begin(std::string_view key) {
  key_ = key;
  types_ = call_.tool().TypesOf(key);
  is_streamed_ = false;
  sent_bytes_ = 0;
  if (!given_.contains(key)) call_.AddKey(key);
}

void ParameterWriter::Stream(std::string_view text) {
  if (!is_streamed_) {
    if (text.size() > kMaxScalarBytes || given_.contains(key_) || !MustBeString(text, types_.json))
      return;
    is_streamed_ = true;
    call_.arguments() += '"';
  }
  AppendJsonEscaped(text.substr(sent_bytes_), call_.arguments());
  sent_bytes_ = text.size();
}

bool ParameterWriter::End(std::string_view text) {
  const auto [earlier, is_new] = given_.emplace(key_, text);
  // A key that comes twice has one reading only if both values are the same.
  if (!is_new) return earlier->second == text;
  const std::optional<std::string> json =
      is_streamed_ ? "\"" : TypedValue(text, types_, call_.dialect());
  if (json) call_.arguments() += *json;
  return json.has_value();
}

}  // namespace nibble
