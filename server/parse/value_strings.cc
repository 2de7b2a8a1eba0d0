// The strings and bare words of a ValueReader, where most slips are.
#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "server/parse/call_reader.h"
#include "server/parse/json_text.h"
#include "server/parse/value_reader.h"

namespace nibble {
namespace {

using enum Progress;

bool IsKeyByte(char byte) {
  return absl::ascii_isalnum(byte) || byte == '_' || byte == '-' || (byte & 0x80) != 0;
}

bool HasOneOf(std::string_view text, std::string_view bytes) {
  return text.find_first_of(bytes) != text.npos;
}

// Skips what follows the backslash of a \u escape, and the second escape of a surrogate pair.
void SkipUnicodeEscape(Scanner& in) {
  const auto skip_digits = [&in] {
    return in.TakeWhile(
        [left = 4](char c) mutable { return left-- > 0 && absl::ascii_isxdigit(c); });
  };
  const std::string digits = absl::AsciiStrToLower(Text(skip_digits()));
  if (digits >= "d800" && digits < "dc00" && in.Skip("\\u")) skip_digits();
}

}  // namespace

std::string_view ValueReader::SkipQuote(Scanner& in) const {
  if (in.Skip("\"")) return "\"";
  if (in.Skip("'")) return "'";
  return gemma_ && in.Skip(kGemmaQuote) ? kGemmaQuote : "";
}

void ValueReader::StartString(std::string_view quote, bool is_key) {
  json_ += '"';
  string_ = {.quote = quote, .is_key = is_key, .start = json_.size()};
  state_ = State::kString;
}

Progress ValueReader::InString(Scanner& in) {
  if (in.Sees(string_.quote)) return AtQuote(in);
  const bool is_raw = string_.quote == kGemmaQuote;
  if (!is_raw && in.Peek() == '\\') return AtEscape(in);
  if (!held()) {
    if (is_raw && in_arguments() && !string_.is_key) {
      if (const std::optional<Progress> progress = EndUnclosedString(in)) return *progress;
    }
    // These show that the string's closing quote is missing, or is of the wrong kind.
    const bool may_be_unclosed = gemma_ || string_.has_raw_control || string_.inner_quotes > 0;
    if (may_be_unclosed && SeesLastMarker(in, dialect_)) return kUnreadable;
    if (gemma_ && !is_raw && in.Sees(kGemmaQuote)) return kUnreadable;
  }
  if (in.starved()) return kGoesOn;
  string_.has_raw_control |= static_cast<unsigned char>(in.Peek()) < ' ';
  AppendJsonEscaped(in.Take(), json_);
  return kGoesOn;
}

// A backslash that begins no escape stands for itself, as in "\d+". Beside real escapes that leaves
// two readings, as in "C:\Users\new".
Progress ValueReader::AtEscape(Scanner& in) {
  const size_t start = in.position();
  in.Take();
  if (in.AtEnd()) return kUnreadable;
  if (in.Skip("'")) {
    if (string_.quote != "'") return kUnreadable;
    json_ += '\'';
    return kGoesOn;
  }
  if (in.SeesOneOf("\"\\/bfnrtu")) {
    if (in.Take() == "u") SkipUnicodeEscape(in);
    const std::string escape(in.passed().substr(start));
    if (in.starved() || (escape[1] == 'u' && !IsJson('"' + escape + '"'))) return kUnreadable;
    string_.has_escape = true;
    json_ += escape;
  } else {
    string_.has_raw_backslash = true;
    json_ += "\\\\";
  }
  return string_.has_escape && string_.has_raw_backslash ? kUnreadable : kGoesOn;
}

// A quote ends the string if what follows it may follow a value. Other quotes are part of the
// string, and must come in pairs.
Progress ValueReader::AtQuote(Scanner& in) {
  in.Skip(string_.quote);
  const bool ends = string_.is_key || open_.empty() || held() ||
                    (string_.inner_quotes % 2 == 0 && FollowsValue(in));
  if (in.starved()) return kGoesOn;
  if (ends) return EndString();
  if (in_array()) return kUnreadable;  // It could as well separate two items.
  ++string_.inner_quotes;
  json_ += string_.quote == "'" ? "'" : "\\\"";
  return kGoesOn;
}

// Ends a Gemma string that lacks its closing quote, before the call's end or the next argument.
std::optional<Progress> ValueReader::EndUnclosedString(const Scanner& in) {
  Scanner ahead = in;
  if (in.SeesOneOf(closers())) {
    ahead.Take();
    if (!SeesLastMarker(ahead, dialect_) || in.starved()) return std::nullopt;
    const std::string_view text = std::string_view(json_).substr(string_.start);
    const bool has_other_reading = string_.inner_quotes > 0 || string_.has_key ||
                                   text.ends_with('"') || text.ends_with('\'') ||
                                   std::ranges::count(text, '{') != std::ranges::count(text, '}') ||
                                   std::ranges::count(text, '(') != std::ranges::count(text, ')');
    return has_other_reading ? kUnreadable : EndString();
  }
  if (!ahead.Skip(",")) return std::nullopt;
  const std::string_view key = SkipKey(ahead);
  if (key.empty()) return std::nullopt;
  ahead.SkipSpace();
  const bool opens_string = tool_->Owns(key) && !Has(key) && string_.inner_quotes == 0 &&
                            ahead.Skip(kGemmaQuote) && !FollowsValue(ahead);
  if (in.starved()) return std::nullopt;
  if (opens_string) return string_.has_key ? kUnreadable : EndString();
  string_.has_key = true;
  return std::nullopt;
}

Progress ValueReader::EndString() {
  if (string_.inner_quotes > 0 && MaySwallowKey()) return kUnreadable;
  json_ += '"';
  if (!string_.is_key) return EndValue();
  const std::string_view key = std::string_view(json_).substr(string_.start - 1);
  if (!IsJson(key)) return kUnreadable;
  EndKey(*JsonString(key));
  return kGoesOn;
}

// Whether a string with inner quotes could also be several members with a wrong separator.
bool ValueReader::MaySwallowKey() const {
  const absl::string_view text = Text(json_).substr(string_.start);
  const auto has_member = [&](const std::string& key) {
    return absl::StrContains(text, key + "\\\":") || absl::StrContains(text, key + "':") ||
           absl::StrContains(text, key + ":\\\"") || absl::StrContains(text, key + ": \\\"") ||
           (!key.empty() && absl::StrContains(text, "\\\"" + key + "\\\""));
  };
  if (!in_arguments() || tool_->types.empty()) return has_member("");
  return std::ranges::any_of(tool_->types, [&](const auto& property) {
    return !Has(property.first) && has_member(property.first);
  });
}

Progress ValueReader::InBareValue(Scanner& in) {
  if (in.Skip(gemma_ ? kGemmaQuote : "\"")) {
    string_ = {};
    if (!FollowsValue(in) || in.starved()) return kUnreadable;
    return EndBareValue(/*has_closing_quote=*/true);
  }
  const bool at_delimiter = in.Peek() == ',' || in.SeesOneOf(closers());
  bool ends = in.Sees(dialect_.close) || (!gemma_ && Scanner::IsSpace(in.Peek()));
  if (at_delimiter) {
    // Only a whole argument of Gemma's may be a text with commas and brackets in it.
    Scanner ahead = in;
    ends = !gemma_ || !in_arguments() ||
           (!bare_has_delimiter_ && IsJson(FromPython(Trimmed(bare_)))) ||
           (ahead.Skip(",") ? MayBeNextKey(SkipKey(ahead)) : SeesOnlyClosers(in, dialect_));
  }
  if (in.starved()) return kGoesOn;
  if (ends) return EndBareValue(/*has_closing_quote=*/false);
  bare_has_delimiter_ |= at_delimiter;
  bare_ += in.Take();
  return kGoesOn;
}

Progress ValueReader::EndBareValue(bool has_closing_quote) {
  const std::string_view word = Trimmed(bare_);
  const bool may_be_string = !in_arguments() || (types_ & kJsonString) != 0;
  if (IsJson(FromPython(word)) && !(has_closing_quote && may_be_string)) {
    json_ += FromPython(word);
    return EndValue();
  }
  if (!may_be_string) return kUnreadable;
  if (has_closing_quote) {
    // In [a, b"] the missing quote may belong before either word.
    if (has_nested_bare_string_) return kUnreadable;
  } else {
    const bool is_foreign_literal = word == "NaN" || word == "undefined" ||
                                    word.ends_with("Infinity") || word == "..." || word == "nil";
    const bool may_be_members = HasOneOf(word, ", \n") && HasOneOf(word, ":=");
    // In JSON a bare word is more often a variable or a bad number, unless a string is called for.
    const bool is_expected =
        gemma_ || (in_arguments() && types_ != kAnyJson && std::ranges::all_of(word, IsKeyByte));
    if (is_foreign_literal || may_be_members || !is_expected || HasOneOf(word, "\"{}[]")) {
      return kUnreadable;
    }
    has_nested_bare_string_ |= !in_arguments();
  }
  json_ += AsJsonString(has_closing_quote ? std::string_view(bare_) : word);
  return EndValue();
}

bool ValueReader::FollowsValue(Scanner in) const {
  in.SkipSpace();
  if (in.AtEnd() || in.Sees(dialect_.close)) return true;
  if (in.SeesOneOf(closers())) {
    if (!gemma_ || !in_arguments()) return true;
    SkipClosers(in);
    return in.AtEnd() || SeesOnlyClosers(in, dialect_);
  }
  if (in.Skip(",")) return string_.inner_quotes == 0 || MayBeNextKey(SkipKey(in));
  if (in_array()) return false;
  // The comma before the next key may be missing.
  const bool is_quoted = in.Peek() == '"';
  const std::string_view key = SkipKey(in);
  if (key.empty()) return false;
  return (is_quoted && string_.inner_quotes == 0) ||
         (in_arguments() && tool_->Owns(key) && !Has(key));
}

// Skips a plain key and its colon. Returns nothing if they do not come next.
std::string_view ValueReader::SkipKey(Scanner& in) const {
  in.SkipSpace();
  const std::string_view quote = SkipQuote(in);
  const std::string_view key = in.TakeWhile(IsKeyByte);
  if (key.empty() || (!quote.empty() && !in.Skip(quote))) return {};
  in.SkipSpace();
  return in.Skip(":") || (open_ == "(" && in.Skip("=")) ? key : "";
}

bool ValueReader::MayBeNextKey(std::string_view key) const {
  return !key.empty() && (!in_arguments() || tool_->types.empty() || tool_->Owns(key));
}

}  // namespace nibble
