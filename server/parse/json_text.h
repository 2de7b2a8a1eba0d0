// JSON that stays text. Values are cut out of their document and never written anew, so that keys
// keep their order and numbers their digits. Everything here takes linear time, at any depth.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace nibble {

// Follows the strings and brackets of JSON that arrives byte by byte, and need not be valid.
class JsonNesting {
 public:
  void Push(char byte);

  bool in_string() const { return in_string_; }
  int depth() const { return depth_; }

 private:
  bool in_string_ = false;
  bool escaped_ = false;
  int depth_ = 0;
};

std::string_view Trimmed(std::string_view text);
bool IsJson(std::string_view text);
bool IsJsonObject(std::string_view text);
// In quotes, with U+FFFD for what is not UTF-8.
std::string AsJsonString(std::string_view text);

// These take a valid value without white space around it, or nothing, and give the same.

// Empty if `value` is no array.
std::vector<std::string_view> JsonItems(std::string_view value);
// Empty if `value` is no object, or if the key is missing or null.
std::string_view JsonMember(std::string_view value, std::string_view key);
std::optional<std::string> JsonString(std::string_view value);

}  // namespace nibble
