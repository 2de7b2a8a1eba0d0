#include "server/text/added_tokens.h"

#include <utf8proc.h>

#include <algorithm>

#include "server/text/utf8.h"

namespace nibble {
namespace {

// \s and \w as Unicode's Technical Standard 18 defines them.
bool IsSpace(char32_t code_point) {
  const utf8proc_category_t category = utf8proc_category(code_point);
  return (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP) ||
         (code_point >= '\t' && code_point <= '\r') || code_point == 0x85;
}

bool IsWord(char32_t code_point) {
  const utf8proc_category_t category = utf8proc_category(code_point);
  const bool letter_mark_or_digit =
      category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL;
  const bool joiner = code_point == 0x200C || code_point == 0x200D;
  const bool enclosed_letter =
      (code_point >= 0x24B6 && code_point <= 0x24E9) ||
      (code_point >= 0x1F130 && code_point <= 0x1F189 && (code_point - 0x1F130) % 32 < 26);
  return letter_mark_or_digit || category == UTF8PROC_CATEGORY_PC || joiner || enclosed_letter;
}

bool TouchesWord(std::string_view before, std::string_view after) {
  return (!before.empty() && IsWord(LastCharacter(before).code_point)) ||
         (!after.empty() && IsWord(FirstCharacter(after).code_point));
}

std::string_view WithoutTrailingSpace(std::string_view text) {
  while (!text.empty() && IsSpace(LastCharacter(text).code_point)) {
    text.remove_suffix(LastCharacter(text).bytes);
  }
  return text;
}

size_t SkipSpace(std::string_view text, size_t at) {
  while (at < text.size() && IsSpace(FirstCharacter(text.substr(at)).code_point)) {
    at += FirstCharacter(text.substr(at)).bytes;
  }
  return at;
}

}  // namespace

void AddedTokenMatcher::Add(const AddedToken& token) {
  if (token.pattern.empty()) return;
  first_bytes_.set(static_cast<uint8_t>(token.pattern[0]));
  int32_t node = 0;
  for (const char byte : token.pattern) {
    const auto [edge, is_new] = child_of_.try_emplace({node, byte}, token_at_node_.size());
    if (is_new) token_at_node_.push_back(kNoToken);
    node = edge->second;
  }
  if (token_at_node_[node] == kNoToken) token_at_node_[node] = tokens_.size();
  tokens_.push_back(token);
}

const AddedToken* AddedTokenMatcher::LongestPrefix(std::string_view text) const {
  const AddedToken* longest = nullptr;
  int32_t node = 0;
  for (const char byte : text) {
    const auto edge = child_of_.find({node, byte});
    if (edge == child_of_.end()) break;
    node = edge->second;
    if (token_at_node_[node] != kNoToken) longest = &tokens_[token_at_node_[node]];
  }
  return longest;
}

std::vector<AddedTokenMatcher::Segment> AddedTokenMatcher::Split(std::string_view text,
                                                                 Filter counts) const {
  std::vector<Segment> segments;
  size_t plain_begin = 0;
  size_t space_end = 0;  // Remembered, so that a run of space is skipped only once.
  for (size_t at = 0; at < text.size();) {
    const AddedToken* token =
        first_bytes_[static_cast<uint8_t>(text[at])] ? LongestPrefix(text.substr(at)) : nullptr;
    if (token == nullptr || !counts(*token, at + token->pattern.size())) {
      ++at;
      continue;
    }
    const size_t begin = at;
    at += token->pattern.size();
    if (token->single_word && TouchesWord(text.substr(0, begin), text.substr(at))) continue;

    // As in `tokenizers`, the search goes on inside the space that an rstrip token swallowed.
    const std::string_view plain = text.substr(0, begin).substr(std::min(plain_begin, begin));
    segments.push_back({token->lstrip ? WithoutTrailingSpace(plain) : plain, token});
    if (token->rstrip) space_end = SkipSpace(text, std::max(at, space_end));
    plain_begin = token->rstrip ? space_end : at;
  }
  segments.push_back({text.substr(plain_begin), nullptr});
  return segments;
}

}  // namespace nibble
