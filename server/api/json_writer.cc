#include "server/api/json_writer.h"

#include <charconv>
#include <iterator>

#include "server/parse/json_text.h"

namespace nibble {

JsonWriter& JsonWriter::Key(std::string_view key) {
  String(key);
  text_ += ':';
  needs_comma_ = false;
  return *this;
}

JsonWriter& JsonWriter::String(std::string_view text) { return Raw(AsJsonString(text)); }

JsonWriter& JsonWriter::Float(float finite_number) {
  char digits[32];
  return Raw({digits, std::to_chars(digits, std::end(digits), finite_number).ptr});
}

JsonWriter& JsonWriter::Raw(std::string_view json) {
  if (json.empty()) return *this;
  if (std::exchange(needs_comma_, true)) text_ += ',';
  text_ += json;
  return *this;
}

JsonWriter& JsonWriter::Begin(char bracket) {
  Raw({&bracket, 1});
  needs_comma_ = false;
  return *this;
}

JsonWriter& JsonWriter::End(char bracket) {
  text_ += bracket;
  needs_comma_ = true;
  return *this;
}

}  // namespace nibble
