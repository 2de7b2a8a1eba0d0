// JSON that stays text. Values are cut out of their document and never written anew, so that keys
// keep their order and numbers their digits. Everything here takes linear time, at any depth.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace nibble {

std::string_view Trimmed(std::string_view text);
bool IsJson(std::string_view text);
bool IsJsonObject(std::string_view text);
// In quotes, with U+FFFD for what is not UTF-8.
std::string AsJsonString(std::string_view text);
// Appends `bytes` as they stand inside a JSON string. They may begin or end within a character.
void AppendJsonEscaped(std::string_view bytes, std::string& json);
// Replaces each \u escape of half a surrogate pair by that of U+FFFD. JavaScript and Python write
// such a half when they cut a text inside an emoji.
std::string WithoutLoneSurrogates(std::string_view json);

// These take a valid value without white space around it, or nothing, and give the same.

// Empty if `value` is no array.
std::vector<std::string_view> JsonItems(std::string_view value);
// Empty if `value` is no object, or if the key is missing or null.
std::string_view JsonMember(std::string_view value, std::string_view key);
std::optional<std::string> JsonString(std::string_view value);

}  // namespace nibble
