#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace nibble {

// Writes compact JSON straight to text. A tree of nlohmann's values would take ten times the memory
// for an answer's log-probabilities.
//
// The values at the top are separated by commas, like those of a list. So one writer can collect
// items as they come, for another to take with Raw.
//
//   JsonWriter().BeginObject().Key("index").Int(0).EndObject().Take()
class JsonWriter {
 public:
  JsonWriter& BeginObject() { return Begin('{'); }
  JsonWriter& EndObject() { return End('}'); }
  JsonWriter& BeginArray() { return Begin('['); }
  JsonWriter& EndArray() { return End(']'); }
  JsonWriter& Key(std::string_view key);

  JsonWriter& String(std::string_view text);
  // Null if `text` is empty.
  JsonWriter& StringOrNull(std::string_view text) { return text.empty() ? Null() : String(text); }
  JsonWriter& Int(int64_t number) { return Raw(std::to_string(number)); }
  JsonWriter& Float(float finite_number);
  JsonWriter& Bool(bool value) { return Raw(value ? "true" : "false"); }
  JsonWriter& Null() { return Raw("null"); }
  // What another writer wrote, which may be nothing.
  JsonWriter& Raw(std::string_view json);
  JsonWriter& ArrayOf(const JsonWriter& items) { return BeginArray().Raw(items.text_).EndArray(); }

  size_t size() const { return text_.size(); }
  bool empty() const { return text_.empty(); }
  std::string Take() { return std::exchange(*this, {}).text_; }

 private:
  JsonWriter& Begin(char bracket);
  JsonWriter& End(char bracket);

  std::string text_;
  bool needs_comma_ = false;
};

}  // namespace nibble
